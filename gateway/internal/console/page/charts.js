// The drawings: distributions, stage bars, waterfalls and strips of gaps.

import { html, spaced, svg, time } from "./dom.js";

/** @param {Distribution} d @param {number} width in pixels */
export function histogram(d, width) {
  const [top, base, side] = [30, 124, 22];
  const [low, high] = [d.bounds_ms[0], d.bounds_ms[d.bounds_ms.length - 1]];
  const x = (/** @type {number} */ ms) => side + ((width - 2 * side) * Math.log(Math.max(low, ms) / low)) / Math.log(high / low);
  const label = (/** @type {number} */ at, /** @type {number} */ y, /** @type {string} */ text, kind = "") =>
    svg("text", { x: Math.min(Math.max(at, 3.6 * text.length), width - 3.6 * text.length), y, "text-anchor": "middle", class: kind }, text);
  const chart = svg("svg", { viewBox: `0 0 ${width} ${base + 18}`, role: "img", "aria-label": "Histogram" });
  for (let ms = low; ms <= 1.01 * high; ms *= 10) {
    chart.append(svg("line", { x1: x(ms), x2: x(ms), y1: top, y2: base + 3 }), label(x(ms), base + 16, time(ms)));
  }
  const most = Math.max(...d.bins);
  d.bins.forEach((count, i) => {
    const [from, to] = [d.bounds_ms[i], d.bounds_ms[i + 1]];
    // One slow sample among thousands must still show.
    const height = Math.max(2, ((base - top) * count) / most);
    const late = from >= 0.999 * (d.objective_ms ?? Infinity);
    if (count > 0) {
      chart.append(svg("rect", { x: x(from) + 0.5, y: base - height, width: Math.max(1, x(to) - x(from) - 1), height, rx: 1.5,
        class: late ? "late" : "" },
        svg("title", {}, `${count} from ${time(from)} to ${time(to)}`)));
    }
  });
  chart.append(svg("line", { x1: side, x2: width - side, y1: base, y2: base }));
  let free = 0;
  for (const name of /** @type {const} */ (["p50", "p95", "p99"])) {
    const at = x(d.percentiles_ms?.[name] ?? low);
    free = Math.max(at, free + 26);
    chart.append(svg("line", { x1: at, x2: at, y1: top - 3, y2: base, class: "mark" }), label(free, top - 6, name));
  }
  if (d.objective_ms) {
    const at = x(d.objective_ms);
    chart.append(svg("line", { x1: at, x2: at, y1: top - 3, y2: base, class: "objective" }), label(at, 10, "objective", "objective"));
  }
  return chart;
}

/** @param {number} share of the bar's width @param {string} stage */
function part(share, stage, offset = 0) {
  const i = html("i", stage ? { "data-stage": stage, title: spaced(stage) } : {});
  i.style.width = `${100 * share}%`;
  i.style.marginLeft = `min(${100 * offset}%, 100% - 2px)`;
  return i;
}

/** @param {number} share */
export const gauge = (share) => html("div", { class: "bar" }, part(share, ""));

/** @param {Stages} stages @param {number} whole the milliseconds of a full bar */
export const stageBar = (stages, whole) =>
  html("div", { class: "bar" }, ...Object.entries(stages).map(([stage, ms]) => part(ms / whole, stage)));

/** @param {Stages} stages */
export const legend = (stages) =>
  html("div", { class: "legend" },
    ...Object.entries(stages).map(([stage, ms]) => html("span", { "data-stage": stage }, `${spaced(stage)} ${time(ms)}`)));

/** @param {Stages} stages */
export const total = (stages) => Object.values(stages).reduce((sum, ms) => sum + ms, 0);

/** @param {Stages} stages */
export function waterfall(stages) {
  const [chart, whole] = [html("div", { class: "waterfall" }), total(stages)];
  let at = 0;
  for (const [stage, ms] of Object.entries(stages)) {
    chart.append(html("span", {}, spaced(stage)), html("div", { class: "bar" }, part(ms / whole, stage, at / whole)),
      html("span", { class: "number" }, time(ms)));
    at += ms;
  }
  return chart;
}

/** @param {number[]} gaps @param {number | undefined} objective */
export function strip(gaps, objective) {
  const [width, top, base] = [560, 16, 116];
  const [longest, step] = [Math.max(...gaps, 0.001), Math.min(14, width / gaps.length)];
  const y = (/** @type {number} */ ms) => base - ((base - top) * ms) / longest;
  const chart = svg("svg", { viewBox: `0 0 ${width} ${base + 1}`, class: "strip", role: "img", "aria-label": "Gaps between tokens" },
    svg("text", { x: 0, y: top - 5 }, time(longest)), svg("line", { x1: 0, x2: width, y1: top, y2: top }),
    svg("line", { x1: 0, x2: width, y1: base, y2: base }));
  gaps.forEach((ms, i) => {
    const height = Math.max(1, base - y(ms));
    chart.append(svg("rect", { x: i * step, y: base - height, width: 0.8 * step, height,
      class: ms > (objective ?? Infinity) ? "late" : "" }, svg("title", {}, time(ms))));
  });
  if (objective && objective < longest) chart.append(svg("line",
    { x1: 0, x2: width, y1: y(objective), y2: y(objective), class: "objective" }));
  return chart;
}
