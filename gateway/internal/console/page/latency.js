// Shows the diagnosis of slow first tokens, and the distributions of TTFT and ITL.

import { histogram, legend, stageBar, total } from "./charts.js";
import { byId, counted, html, percent, show, spaced, time } from "./dom.js";

/** @type {{[cause: string]: string}} */
const causes = {
  cache_miss: "from cache misses", throttled_gpu: "on a throttled GPU", cold_start: "for a model to load",
  worker_failure: "on a worker that failed", prefill_backlog: "for prefill", slow_link: "for KV transfers",
  decode_slots: "for a decode slot", kv_space: "for KV space",
};

/** @param {string} text */
const withFlags = (text) => text.split(/(--[a-z-]+)/).map((piece, i) => (i % 2 ? html("code", {}, piece) : piece));

// The class whose latencies are drawn: the chosen one, or else the most urgent one that misses an objective, or else the busiest.
/** @param {Activity} a @param {string} chosen @returns {Latencies} */
export const classToShow = (a, chosen) => (!chosen && a.classes.find((c) => c.ttft.met === false || c.itl.met === false)) || a;

/** @param {Latencies} shown */
export function showDiagnosis(shown) {
  const d = shown.diagnosis;
  byId("diagnosis").hidden = !d;
  if (!d) return;
  const slowest = d.requests === 1 ? `The slowest ${shown.class} request` : `The slowest ${counted(d.requests, `${shown.class} request`)}`;
  show(byId("diagnosis"),
    html("h2", {}, "Tail TTFT goes to ", html("span", { id: "stage" }, spaced(d.stage)), d.cause in causes && `, ${causes[d.cause]}`),
    html("p", {}, `${slowest} spent ${percent(d.share)} of the wait there. `, ...withFlags(d.advice)),
    stageBar(d.stages_ms, total(d.stages_ms)), legend(d.stages_ms));
}

/** @param {string} id @param {string} title @param {string} sample @param {Distribution} d @param {string} className */
export function showDistribution(id, title, sample, d, className) {
  const [card, p] = [byId(id), d.percentiles_ms];
  const held = d.met;
  const figure = (/** @type {string} */ name, /** @type {number | undefined} */ ms, kind = "") =>
    html("div", {}, html("dt", {}, name), html("dd", { class: kind }, time(ms)));
  show(card,
    html("div", { class: "title" }, html("h2", {}, title), html("span", { class: "quiet" }, `${className} · ${counted(d.count, sample)}`),
      held !== undefined && html("span", { class: `tag ${held ? "good" : "bad"}` }, held ? "objective met" : "objective missed")),
    html("dl", { class: "figures" }, figure("p50", p?.p50),
      figure("p95", p?.p95, (p?.p95 ?? 0) > (d.objective_ms ?? Infinity) ? "bad" : ""),
      figure("p99", p?.p99), figure("objective for p95", d.objective_ms, "quiet")),
    p ? histogram(d, Math.max(240, card.clientWidth - 30)) : html("div", { class: "empty" }, "Nothing in this window"));
}
