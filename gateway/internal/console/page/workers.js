// The table of workers.

import { gauge } from "./charts.js";
import { byId, bytes, clock, counted, html, numberColumns, percent, rounded, show, spaced, table } from "./dom.js";

/** @param {number | undefined} value @param {(value: number) => string} format */
const reading = (value, format) => (value === undefined ? [] : [format(value)]);

/** @param {GPUReading} g */
function gpu(g) {
  const readings = [
    reading(g.busy_ratio, (v) => `busy ${percent(v)}`), reading(g.sm_ratio, (v) => `SM ${percent(v)}`),
    reading(g.bandwidth_ratio, (v) => `bandwidth ${percent(v)}`),
    reading(g.memory_used_bytes, bytes), reading(g.power_watts, (v) => `${rounded(v)} W`),
    reading(g.temperature_celsius, (v) => `${v} °C`),
  ];
  return html("div", { title: g.uuid }, `${g.name} `,
    g.throttled && html("span", { class: "tag bad" }, `throttled: ${spaced(g.throttle_reasons.join(", "))}`),
    html("small", {}, readings.flat().join(" · ")));
}

/** @type {import("./dom.js").Column[]} */
const columns = [
  { name: "Worker" }, { name: "Role" }, ...numberColumns("Running", "Waiting"), { name: "KV space" }, { name: "Cache" },
  ...numberColumns("Tokens/s"), { name: "Device", kind: "prose" },
];

/** @param {WorkerEvent} e */
const trouble = (e) => html("div", { class: "bad" }, `${e.kind[0].toUpperCase()}${e.kind.slice(1)} at ${clock(e.at)}: ${e.cause}`);

/** @param {FleetWorker} w @param {WorkerEvent | undefined} silence */
function row(w, silence) {
  const use = (/** @type {number} */ used, /** @type {number} */ all, /** @type {string} */ text) =>
    html("div", { class: "gauge" }, gauge(used / all), text);
  const [kv, space] = [w.load?.reserved_kv_tokens ?? 0, w.capacity?.kv_tokens || 1];
  const [cached, store] = [Number(w.load?.cached_bytes ?? 0), Number(w.capacity?.store_bytes ?? 0)];
  const rate = w.role === "prefill" ? w.rates?.prompt_tokens_per_second : w.rates?.generated_tokens_per_second;
  const borrowed = w.load?.borrowed ? `${w.load.borrowed} for ${w.role === "prefill" ? "decode" : "prefill"}` : "";
  return { id: w.id, model: w.model, role: w.role, cells: [
    [w.id, html("small", {}, w.model)], [w.role, html("small", {}, borrowed)],
    String(w.load?.running ?? 0), html("span", { class: w.load?.waiting ? "warn" : "" }, String(w.load?.waiting ?? 0)),
    use(kv, space, percent(kv / space)), store ? use(cached, store, `${bytes(cached)} of ${bytes(store)}`) : "–",
    [rate === undefined ? "–" : rounded(rate), html("small", {}, ...reading(w.rates?.joules_per_token, (v) => `${rounded(v)} J/token`))],
    [silence && trouble(silence), w.draining && html("div", { class: "bad" }, `Draining: ${w.draining}`),
      w.restarts > 0 && html("div", { class: "warn" }, `${counted(w.restarts, "restart")}, the last after ${w.last_error}`),
      ...(w.gpus.length ? w.gpus.map(gpu) : [w.placement])],
  ] };
}

// A worker that has died keeps its row until it is back, or until its death is before the window.
/** @param {WorkerEvent} e */
const missingRow = (e) =>
  ({ id: e.worker, model: e.model, role: e.role, cells: [[e.worker, html("small", {}, e.model)], e.role, "", "", "", "", "", trouble(e)] });

/** @param {FleetStatus} fleet @param {WorkerEvent[]} events @param {string} model */
export function showWorkers(fleet, events, model) {
  const chosen = (/** @type {{model: string}} */ item) => !model || item.model === model;
  const workers = fleet.workers.filter(chosen);
  const lasting = events.filter((e) => !e.ended);
  const missing = lasting.filter((e) => ["died", "lost"].includes(e.kind) && !workers.some((w) => w.id === e.worker));
  const silenceOf = (/** @type {FleetWorker} */ w) => lasting.find((e) => e.worker === w.id && e.kind === "unresponsive");
  const rows = [...workers.map((w) => row(w, silenceOf(w))), ...missing.map(missingRow)]
    .sort((a, b) => a.model.localeCompare(b.model) || b.role.localeCompare(a.role) || a.id.localeCompare(b.id, "en", { numeric: true }));
  show(byId("workers"), rows.length > 0 && table(columns, rows));
  const notes = [
    ...(workers.length ? [] : ["No worker is warm."]),
    ...fleet.replicas.filter((r) => chosen(r) && r.desired > r.ready)
      .map((r) => `The load of ${r.model} needs ${r.desired} ${r.role} workers, and has ${r.ready}.`),
    ...fleet.gpu_advice.filter((kind) => kind.suits !== "either").map((kind) => `${kind.name} suits ${kind.suits}.`),
  ];
  show(byId("fleet"), notes.join(" "));
  byId("simulated").hidden = !workers.some((w) => w.simulated);
}
