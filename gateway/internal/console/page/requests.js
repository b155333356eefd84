// The list of requests, and the details that a click on a request opens.

import { stageBar, strip, waterfall } from "./charts.js";
import { byId, bytes, clock, counted, html, inUse, moment, rounded, show, spaced, time, whole } from "./dom.js";
import { requestLink } from "./filters.js";

export const longestList = 500;

/** @param {RequestRecord} r */
const stagesOf = (r) => r.stages_ms ?? { remote: r.ttft_ms };

/** @param {RequestRecord} r */
const path = (r) => (r.route === "split" ? `${r.prefill_worker} → ${r.decode_worker}` : r.decode_worker || r.answered_by);

/** @param {RequestSummary} s */
function facts(s) {
  const r = s.record;
  /** @type {[string, import("./dom.js").Child][]} */
  const all = [
    ["Error", s.error], ["Request", requestLink(s.request_id)], ["Arrived", moment(s.arrived)], ["Trace", r?.trace_id], ["Key", s.key],
    ["Model", [s.model, s.class].filter(Boolean).join(", ")],
    ["Route", r && (r.reason || r.route)],
    ["Predicted TTFT", r?.predicted_ttft_ms !== undefined && time(r.predicted_ttft_ms)], ["Whole request", time(s.duration_ms)],
    ["Cached", s.usage && `${s.usage.cached_tokens} of ${s.usage.prompt_tokens} prompt tokens`],
    ["KV handed over", Number(r?.kv_bytes) > 0 && bytes(Number(r?.kv_bytes))],
    ["Device time", r?.device_ms !== undefined && time(r.device_ms)],
    ["Energy", r?.joules_per_token !== undefined && `${rounded(r.energy_joules ?? 0)} J, ${rounded(r.joules_per_token)} J/token`],
    ["Moved from", s.left_workers.join(", ")],
    ["Preemptions", !!r?.preemptions && String(r.preemptions)],
    ["Borrowed", r?.borrowed_workers.join(", ")],
    ["Throttled", r?.throttled_workers.join(", ")], ["Fallbacks", r?.fallbacks.join("; ")], ["Warnings", r?.warnings.join("; ")],
  ];
  return html("dl", { class: "facts wide" }, ...all.flatMap(([name, value]) => (value ? [html("dt", {}, name),
    html("dd", {}, value)] : [])));
}

/** @param {RequestSummary} s @param {ClassActivity[]} classes has the objectives */
export function detail(s, classes) {
  const [r, itl] = [s.record, s.record?.itl_ms];
  const each = s.gaps_per_value > 1 ? `; each bar is the longest of ${s.gaps_per_value}` : "";
  return html("div", { class: "detail" },
    r && html("div", {}, html("h3", {}, `First token after ${time(r.ttft_ms)}`), waterfall(stagesOf(r))),
    itl && html("div", {}, html("h3", {}, `Gaps between tokens: p50 ${time(itl.p50)}, p95 ${time(itl.p95)}, p99 ${time(itl.p99)}${each}`),
      strip(s.gaps_ms, classes.find((c) => c.class === s.class)?.itl.objective_ms)),
    facts(s));
}

/** @param {RequestSummary} s */
const identity = (s) => `${s.arrived} ${s.request_id}`;

/** @type {{[result: string]: string}} */
const tones = { late: "warn", cancelled: "quiet", invalid: "quiet", refused: "bad", failed: "bad" };

/** @param {RequestSummary} s @param {ClassActivity[]} classes @param {number} longest @param {boolean} open */
function row(s, classes, longest, open) {
  const [r, own] = [s.record, classes.find((c) => c.class === s.class)];
  const against = (/** @type {string} */ label, /** @type {number | undefined} */ ms, /** @type {Distribution | undefined} */ d) =>
    html("span", { class: (ms ?? 0) > (d?.objective_ms ?? Infinity) ? "number bad" : "number", "data-label": label }, time(ms));
  const summary = html("summary", { class: "request" },
    html("span", { class: "quiet" }, clock(s.arrived)), html("span", { class: "id" }, s.request_id), html("span", {}, s.key),
    html("span", {}, s.result in tones && html("span", { class: `tag ${tones[s.result]}`, title: spaced(s.outcome) }, s.result), " ",
      s.left_workers.length > 0 && html("span", { class: "tag quiet" }, "moved"), " ", r ? path(r) : s.error),
    html("span", { class: "number", "data-label": "Tokens" }, s.usage ? `${s.usage.prompt_tokens} + ${s.usage.completion_tokens}` : "–"),
    against("TTFT", r?.ttft_ms, own?.ttft), stageBar(r ? stagesOf(r) : {}, longest), against("ITL p95", r?.itl_ms?.p95, own?.itl));
  return html("details", open ? { "data-id": identity(s), open: "" } : { "data-id": identity(s) }, summary, open && detail(s, classes));
}

// What the list shows, which is older than the rest of the page while the list is in use.
/** @type {{requests: RequestSummary[], classes: ClassActivity[], empty: string}} */
let shown = { requests: [], classes: [], empty: "" };

/** @param {RequestSummary} [toOpen] */
function draw(toOpen) {
  const list = byId("requests");
  const opened = Array.from(list.querySelectorAll("details[open]"), (e) => e.getAttribute("data-id"));
  const longest = Math.max(...shown.requests.map((s) => s.record?.ttft_ms ?? 0));
  const rows = shown.requests.map((s) => row(s, shown.classes, longest, s === toOpen || opened.includes(identity(s))));
  show(list, ...(rows.length ? rows : [html("div", { class: "empty" }, shown.empty)]));
}

// A request's details are built only when it is opened. The event does not bubble.
byId("requests").addEventListener("toggle", () => draw(), true);

/**
 * @param {RequestList} found
 * @param {ClassActivity[]} classes
 * @param {Filters} filters
 * @param {boolean} force redraws even while the list is in use. An open request stays open if it is still listed.
 */
export function showRequests(found, classes, filters, force) {
  const held = shown.requests.length > 0 && inUse(byId("requests"));
  byId("held").toggleAttribute("data-held", held);
  if (held && !force) return;
  const isNewMatch = filters.request && found.matched === 1 && (force || shown.requests.length === 0);
  const empty = filters.request ? "No finished request that this gateway remembers has that id." : "No finished request matches.";
  shown = { requests: found.requests, classes, empty };
  draw(isNewMatch ? found.requests[0] : undefined);
  const which = filters.outcome && !filters.request ? `${filters.outcome} request` : "request";
  show(byId("kept"), found.matched > 0 && `Showing ${whole(found.requests.length)} of ${counted(found.matched, "request")}. `,
    `This gateway remembers every ${which} that ended since ${moment(found.complete_since)}.`);
  byId("more").hidden = found.requests.length >= Math.min(found.matched, longestList);
}
