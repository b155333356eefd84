// Shows the diagnosis of slow first tokens, and the distributions of TTFT and ITL.

import { histogram, legend, stageBar, total } from "./charts.js";
import { byId, counted, html, percent, show, spaced, time } from "./dom.js";

/** @type {{[cause: string]: string}} */
const causes = { cache_miss: "from cache misses", throttled_gpu: "on a throttled GPU", cold_start: "for a model to load" };

/** @param {string} text */
const withFlags = (text) => text.split(/(--[a-z-]+)/).map((piece, i) => (i % 2 ? html("code", {}, piece) : piece));

/** @param {Activity} a */
export function showVerdict(a) {
  const d = a.diagnosis;
  // A request that still waits for its first token is in no distribution yet, so it gets a line of its own.
  const stuck = a.longest_wait_ms > Math.max(a.ttft.objective_ms ?? 0, a.ttft.percentiles_ms?.p99 ?? 0) &&
    html("p", { class: "bad" }, `${counted(a.waiting, "request")} still without a token, for up to ${time(a.longest_wait_ms)}. ` +
      `See below which workers have a queue.`);
  const lost = a.unanswered > 0 &&
    html("p", { class: "bad" }, `${counted(a.unanswered, "request")} ended without a token, ` +
      `after up to ${time(a.longest_unanswered_ms)}, and count as missed. The lists below say why.`);
  if (!d) {
    show(byId("verdict"), html("h2", {}, "No first token in this window"), lost,
      stuck || !lost && html("p", { class: "quiet" }, "Send a request, or try a prompt below."));
    return;
  }
  const slowest = d.requests === 1 ? "The slowest request" : `The slowest ${d.requests} requests`;
  const held = a.ttft.met;
  show(byId("verdict"),
    html("h2", {}, "Tail TTFT goes to ", html("span", { id: "stage" }, spaced(d.stage)), d.cause in causes && `, ${causes[d.cause]}`),
    html("p", {}, `${slowest} spent ${percent(d.share)} of the wait there. `, held && "The objective holds; to go lower: ",
      html("span", held ? { class: "quiet" } : {}, ...withFlags(d.advice))),
    stuck, lost, stageBar(d.stages_ms, total(d.stages_ms)), legend(d.stages_ms));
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
    p ? histogram(d, Math.max(240, card.clientWidth - 36)) : html("div", { class: "empty" }, "Nothing in this window"));
}
