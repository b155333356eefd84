// Latencies, requests, errors and the workers' events on one time axis, and the list of those events.

import { byId, clock, html, inUse, rounded, show, svg, table, time } from "./dom.js";
import { requestLink } from "./filters.js";

// Sizes are in pixels.
const [left, right, panelHeight, panelPitch, titleHeight, laneHeight] = [58, 6, 84, 98, 28, 18];
const maxLanes = 16;

/** @type {{[kind: string]: string}} */
const tones = {
  died: "bad", lost: "bad", unresponsive: "bad", draining: "warn", throttled: "warn", restarted: "good", recovered: "good",
  borrowed: "accent", joined: "quiet", stopped: "quiet",
};

/** @typedef {{from: number, to: number, width: number, x: (ms: number) => number}} Axis */
/** @typedef {{name: string, tone: string, values: (number | undefined)[]}} Series one value for each interval */
/** @typedef {{title: string, series: Series[], format: (value: number) => string, bars?: boolean, objective?: number}} Panel */

/** @param {Axis} axis @param {ActivityInterval} i */
const span = (axis, i) => [axis.x(Date.parse(i.start)), axis.x(Date.parse(i.start) + 1000 * i.seconds)];

/** @param {string} title @param {{name: string, tone: string}[]} key @param {number} top */
const heading = (title, key, top) => svg("text", { x: 0, y: top + 14, class: "name" }, title,
  ...key.map(({ name, tone }) => svg("tspan", { dx: 10, "data-tone": tone }, name)));

/** @param {Series} s @param {number[]} xs @param {(value: number) => number} y */
function line(s, xs, y) {
  const at = s.values.map((value, i) => (value === undefined ? "" : `${xs[i].toFixed(1)} ${y(value).toFixed(1)}`));
  // An interval without samples is a break in the line, so the dots are what shows a lone value.
  return [svg("path", { "data-tone": s.tone, d: at.map((point, i) => point && `${at[i - 1] ? "L" : "M"}${point}`).join("") }),
    svg("path", { "data-tone": s.tone, class: "dots", d: at.map((point) => point && `M${point}h0`).join("") })];
}

/** @param {Panel} p @param {ActivityInterval[]} intervals @param {Axis} axis @param {number} top */
function panel(p, intervals, axis, top) {
  const [ceiling, base] = [top + titleHeight, top + panelHeight];
  const stacked = (/** @type {number} */ i, count = p.series.length) =>
    p.series.slice(0, count).reduce((sum, s) => sum + (s.values[i] ?? 0), 0);
  const highest = Math.max(0, ...(p.bars ? intervals.map((_, i) => stacked(i)) : p.series.flatMap((s) => s.values.map((v) => v ?? 0))));
  const y = (/** @type {number} */ value) => base - ((base - ceiling) * value) / (highest || 1);
  const rule = (/** @type {number} */ at, kind = "") => svg("line", { x1: left, x2: axis.width - right, y1: at, y2: at, class: kind });
  const label = (/** @type {number} */ at, /** @type {string} */ text) =>
    svg("text", { x: left - 6, y: at + 4, "text-anchor": "end" }, text);
  const spans = intervals.map((i) => span(axis, i));
  const bars = (/** @type {Series} */ s, /** @type {number} */ n) => spans.map(([from, to], i) => {
    const height = Math.max(2, base - y(s.values[i] ?? 0));
    return !!s.values[i] &&
      svg("rect", { "data-tone": s.tone, x: from, width: Math.max(1.5, to - from - 1), y: y(stacked(i, n)) - height, height });
  });
  const tooltip = (/** @type {number} */ i) => `${clock(intervals[i].start)}: ` +
    p.series.map((s) => `${s.name} ${s.values[i] === undefined ? "–" : p.format(s.values[i] ?? 0)}`).join(", ");
  const objective = p.objective && p.objective <= highest ? p.objective : 0;
  return svg("g", { "data-id": p.title },
    heading(p.title, objective ? [...p.series, { name: "objective", tone: "bad" }] : p.series, top),
    rule(ceiling), rule(base), label(base, "0"), highest > 0 && label(ceiling, p.format(highest)),
    objective > 0 && rule(y(objective), "objective"),
    ...p.series.flatMap((s, n) => (p.bars ? bars(s, n) : line(s, spans.map(([from, to]) => (from + to) / 2), y))),
    ...spans.map(([from, to], i) =>
      svg("rect", { class: "hover", x: from, width: to - from, y: ceiling, height: base - ceiling }, svg("title", {}, tooltip(i)))));
}

/** @param {Activity} a @param {Latencies} shown @param {string} chosenClass @returns {Panel[]} */
function panels(a, shown, chosenClass) {
  const own = a.classes.find((c) => c.class === shown.class)?.intervals ?? [];
  const counted = a.classes.filter((c) => !chosenClass || c.class === chosenClass);
  const latency = (/** @type {"ttft_ms" | "itl_ms"} */ field) => [
    { name: "p50", tone: "quiet", values: own.map((i) => i[field]?.p50) },
    { name: "p95", tone: "accent", values: own.map((i) => i[field]?.p95) }];
  // The interval under way may be a few milliseconds old, which would make one request look like a flood.
  const rate = (/** @type {keyof RequestCounts} */ name, /** @type {string} */ tone) => ({ name, tone,
    values: (counted[0]?.intervals ?? []).map((interval, i) =>
      counted.reduce((sum, c) => sum + c.intervals[i].requests[name], 0) / Math.max(1, interval.seconds)) });
  const perSecond = (/** @type {number} */ value) => `${rounded(value)}/s`;
  return [
    { title: `TTFT, ${shown.class}`, series: latency("ttft_ms"), format: time, objective: shown.ttft.objective_ms },
    { title: `ITL, ${shown.class}`, series: latency("itl_ms"), format: time, objective: shown.itl.objective_ms },
    { title: "Requests", series: [rate("arrived", "accent")], format: perSecond, bars: true },
    { title: "Errors", series: [rate("failed", "bad"), rate("refused", "warn"), rate("invalid", "quiet")], format: perSecond, bars: true },
  ];
}

/** @param {WorkerEvent[]} events @param {string[]} workers @param {Axis} axis @param {number} top */
function lanes(events, workers, axis, top) {
  const lane = (/** @type {string} */ worker, /** @type {number} */ n) => {
    const y = top + titleHeight + laneHeight * n;
    // The later events are drawn over the earlier ones.
    const marks = events.filter((e) => e.worker === worker).reverse().map((e) => {
      const from = Math.min(axis.x(Date.parse(e.at)), axis.width - right - 3);
      const width = Math.max(3, axis.x(e.ended ? Date.parse(e.ended) : axis.to) - from);
      return svg("rect", { "data-tone": tones[e.kind] ?? "quiet", "data-kind": e.kind, x: from, width, y, height: laneHeight - 6, rx: 2 },
        svg("title", {}, `${clock(e.at)}: ${e.worker} ${e.kind}${e.cause && `, ${e.cause}`}`));
    });
    return svg("g", { "data-id": worker }, svg("line", { x1: left, x2: axis.width - right, y1: y + 6, y2: y + 6 }),
      svg("text", { x: 0, y: y + 10 }, worker.length > 9 ? `…${worker.slice(-8)}` : worker, svg("title", {}, worker)), ...marks);
  };
  const key = [
    { name: "down", tone: "bad" }, { name: "back", tone: "good" }, { name: "impaired", tone: "warn" },
    { name: "borrowed", tone: "accent" }];
  return svg("g", { "data-id": "Workers" }, heading("Workers", key, top), ...workers.map(lane));
}

/** @param {Axis} axis @param {number} y */
function ticks(axis, y) {
  const fitting = (axis.width - left) / 80;
  const step = 1000 * ([10, 20, 30, 60, 120, 180].find((seconds) => (axis.to - axis.from) / 1000 / seconds <= fitting) ?? 300);
  const group = svg("g", { "data-id": "ticks" });
  for (let ms = Math.ceil(axis.from / step) * step; ms <= axis.to; ms += step) {
    const x = axis.x(ms);
    group.append(svg("line", { x1: x, x2: x, y1: y, y2: y + 4, class: "mark" }),
      svg("text", { x: Math.min(x, axis.width - 26), y: y + 16, "text-anchor": "middle" },
        step < 60_000 ? clock(ms) : clock(ms).slice(0, 5)));
  }
  return group;
}

/** @param {WorkerEvent} e */
function eventRow(e) {
  const lasted = e.ended && e.ended !== e.at && ` for ${time(Date.parse(e.ended) - Date.parse(e.at))}`;
  const counts = [e.moved_requests > 0 && `${e.moved_requests} moved`, e.failed_requests > 0 && `${e.failed_requests} failed`]
    .filter(Boolean);
  const links = e.request_ids.length > 0 &&
    html("details", {}, html("summary", {}, counts.join(", ") || "show"), ...e.request_ids.map(requestLink));
  const kind = html("span", { class: "tag", "data-tone": tones[e.kind] ?? "quiet" }, e.kind);
  return { id: `${e.at} ${e.worker} ${e.kind}`, cells: [`${clock(e.at)} ${e.worker}`, [kind, lasted], e.cause, links] };
}

/** @type {import("./dom.js").Column[]} */
const eventColumns = [{ name: "Worker" }, { name: "Event" }, { name: "Cause", kind: "prose" }, { name: "Requests", kind: "prose" }];

/**
 * @param {Activity} a
 * @param {Latencies} shown
 * @param {string} chosenClass
 * @param {boolean} force redraws the list of events even while it is in use
 */
export function showTimeline(a, shown, chosenClass, force) {
  const width = Math.max(280, byId("timeline").clientWidth);
  // A young gateway's figures fill the width, down to a minute.
  const to = Date.parse(a.until);
  const from = Math.min(Date.parse(a.since), to - 60_000);
  const axis = { from, to, width, x: (/** @type {number} */ ms) => left + ((width - left - right) * Math.max(0, ms - from)) / (to - from) };
  const charts = panels(a, shown, chosenClass);
  const events = a.worker_events;
  const failures = events.filter((e) => tones[e.kind] === "bad");
  const workers = [...new Set([...failures, ...events].map((e) => e.worker))].slice(0, maxLanes).sort();
  const lanesTop = charts.length * panelPitch;
  const bottom = lanesTop + (workers.length && titleHeight + laneHeight * workers.length);
  const frame = { viewBox: `0 0 ${width} ${bottom + 20}`, role: "img", "aria-label": "Latencies and requests over time" };
  show(byId("timeline"), svg("svg", frame,
    svg("g", { "data-id": "failures" }, ...failures.map((e) => axis.x(Date.parse(e.at)))
      .map((x) => svg("line", { "data-tone": "bad", x1: x, x2: x, y1: titleHeight, y2: bottom }))),
    ...charts.map((p, n) => panel(p, a.classes[0]?.intervals ?? [], axis, n * panelPitch)),
    workers.length > 0 && lanes(events, workers, axis, lanesTop), ticks(axis, bottom)));

  if (!force && inUse(byId("events"))) return;
  // Borrowing is routine, so it comes last, where it cannot push a death out of sight.
  const listed = [...events.filter((e) => e.kind !== "joined" && e.kind !== "borrowed"), ...events.filter((e) => e.kind === "borrowed")];
  show(byId("events"), listed.length > 0 && table(eventColumns, listed.map(eventRow)));
}
