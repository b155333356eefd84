// The lists of recent and of slowest requests, and the details that a click on a request opens.

import { stageBar, strip, waterfall } from "./charts.js";
import { byId, bytes, html, rounded, spaced, time } from "./dom.js";

/** @param {RequestRecord} r */
const stagesOf = (r) => r.stages_ms ?? { remote: r.ttft_ms };

/** @param {RequestRecord} r */
const path = (r) => (r.route === "split" ? `${r.prefill_worker} → ${r.decode_worker}` : r.decode_worker || r.answered_by);

/** @param {RequestSummary} s */
function facts(s) {
  const r = s.record;
  /** @type {[string, string | false | undefined][]} */
  const all = [
    ["Error", s.error], ["Request", s.request_id], ["Trace", r?.trace_id], ["Model", [s.model, s.class].filter(Boolean).join(", ")],
    ["Route", r && (r.reason || r.route)],
    ["Predicted TTFT", r?.predicted_ttft_ms !== undefined && time(r.predicted_ttft_ms)], ["Whole request", time(s.duration_ms)],
    ["Cached", s.usage && `${s.usage.cached_tokens} of ${s.usage.prompt_tokens} prompt tokens`],
    ["KV handed over", Number(r?.kv_bytes) > 0 && bytes(Number(r?.kv_bytes))],
    ["Energy", r?.joules_per_token !== undefined && `${rounded(r.joules_per_token)} J/token`],
    ["Preemptions", !!r?.preemptions && String(r.preemptions)],
    ["Borrowed", r?.borrowed_workers.join(", ")],
    ["Throttled", r?.throttled_workers.join(", ")], ["Fallbacks", r?.fallbacks.join("; ")], ["Warnings", r?.warnings.join("; ")],
  ];
  return html("dl", { class: "facts wide" }, ...all.flatMap(([name, value]) => (value ? [html("dt", {}, name),
    html("dd", {}, value)] : [])));
}

/** @param {RequestSummary} s @param {Activity} a */
export function detail(s, a) {
  const [r, itl] = [s.record, s.record?.itl_ms];
  const each = s.gaps_per_value > 1 ? `; each bar is the longest of ${s.gaps_per_value}` : "";
  return html("div", { class: "detail" },
    r && html("div", {}, html("h3", {}, `First token after ${time(r.ttft_ms)}`), waterfall(stagesOf(r))),
    itl && html("div", {}, html("h3", {}, `Gaps between tokens: p50 ${time(itl.p50)}, p95 ${time(itl.p95)}, p99 ${time(itl.p99)}${each}`),
      strip(s.gaps_ms, s.class === a.class ? a.itl.objective_ms : undefined)),
    facts(s));
}

/** @param {RequestSummary} s */
const identity = (s) => `${s.arrived} ${s.request_id}`;

/** @param {RequestSummary} s @param {Activity} a @param {number} longest @param {boolean} open */
function row(s, a, longest, open) {
  const r = s.record;
  const against = (/** @type {number | undefined} */ ms, /** @type {Distribution} */ d) =>
    html("span", { class: s.class === a.class && (ms ?? 0) > (d.objective_ms ?? Infinity) ? "number bad" : "number" }, time(ms));
  const opening = html("details", { "data-request": identity(s) }, html("summary", { class: "request" },
    html("span", { class: "quiet" }, new Date(s.arrived).toLocaleTimeString("en-GB")), html("span", { class: "id" }, s.request_id),
    html("span", {}, s.outcome !== "ok" && html("span", { class: s.outcome === "cancelled" ? "tag quiet" : "tag bad" }, spaced(s.outcome)),
      r && ` ${path(r)}`),
    html("span", { class: "number" }, s.usage && `${s.usage.prompt_tokens} + ${s.usage.completion_tokens}`),
    against(r?.ttft_ms, a.ttft), stageBar(r ? stagesOf(r) : {}, longest), against(r?.itl_ms?.p95, a.itl)));
  const fill = () => opening.append(detail(s, a));
  opening.toggleAttribute("open", open);
  if (open) fill();
  else opening.addEventListener("toggle", fill, { once: true });
  return opening;
}

let shown = "";

/**
 * @param {Activity} a
 * @param {"recent" | "slowest"} which
 * @param {boolean} force redraws even while a request is open. That request stays open if it is still listed.
 */
export function showRequests(a, which, force) {
  const [list, requests] = [byId("requests"), a[which]];
  const open = () => Array.from(list.querySelectorAll("details[open]"), (e) => e.getAttribute("data-request"));
  const [opened, next] = [open(), JSON.stringify([a.class, requests.map(identity)])];
  if (force || (opened.length === 0 && next !== shown)) {
    shown = next;
    const longest = Math.max(...requests.map((s) => s.record?.ttft_ms ?? 0));
    const rows = requests.map((s) => row(s, a, longest, opened.includes(identity(s))));
    list.replaceChildren(...(rows.length ? rows : [html("div", { class: "empty" }, "No request has finished")]));
  }
  byId("held").hidden = open().length === 0;
}
