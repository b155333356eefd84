// The table of workers.

import { gauge } from "./charts.js";
import { byId, bytes, html, percent, rounded, show, spaced } from "./dom.js";

/** @param {number | undefined} value @param {(value: number) => string} format */
const reading = (value, format) => (value === undefined ? [] : [format(value)]);

/** @param {GPUReading} g */
function gpu(g) {
  const readings = [
    reading(g.busy_ratio, (v) => `busy ${percent(v)}`), reading(g.sm_ratio, (v) => `SM ${percent(v)}`),
    reading(g.bandwidth_ratio, (v) => `bandwidth ${percent(v)}`),
    reading(g.memory_used_bytes, bytes), reading(g.power_watts, (v) => `${rounded(v)} W`), reading(g.temperature_celsius, (v) => `${v} °C`),
  ];
  return html("div", { title: g.uuid }, `${g.name} `,
    g.throttled && html("span", { class: "tag bad" }, `throttled: ${spaced(g.throttle_reasons.join(", "))}`),
    html("small", {}, readings.flat().join(" · ")));
}

/** @param {FleetWorker} w */
function row(w) {
  const use = (/** @type {number} */ used, /** @type {number} */ all, /** @type {string} */ text) =>
    html("td", {}, html("div", { class: "gauge" }, gauge(used / all), text));
  const [kv, space] = [w.load?.reserved_kv_tokens ?? 0, w.capacity?.kv_tokens || 1];
  const [cached, store] = [Number(w.load?.cached_bytes ?? 0), Number(w.capacity?.store_bytes ?? 0)];
  const rate = w.role === "prefill" ? w.rates?.prompt_tokens_per_second : w.rates?.generated_tokens_per_second;
  const borrowed = w.load?.borrowed ? `${w.load.borrowed} for ${w.role === "prefill" ? "decode" : "prefill"}` : "";
  return html("tr", {},
    html("td", {}, w.id, html("small", {}, w.model)), html("td", {}, w.role, html("small", {}, borrowed)),
    html("td", { class: "number" }, String(w.load?.running ?? 0)),
    html("td", { class: w.load?.waiting ? "number warn" : "number" }, String(w.load?.waiting ?? 0)),
    use(kv, space, percent(kv / space)), store ? use(cached, store, `${bytes(cached)} of ${bytes(store)}`) : html("td", {}, "–"),
    html("td", { class: "number" }, rate === undefined ? "–" : rounded(rate),
      html("small", {}, ...reading(w.rates?.joules_per_token, (v) => `${rounded(v)} J/token`))),
    html("td", {}, w.draining && html("div", { class: "bad" }, `Draining: ${w.draining}`),
      ...(w.gpus.length ? w.gpus.map(gpu) : [w.placement])));
}

/** @param {FleetStatus} fleet @param {string} model */
export function showWorkers(fleet, model) {
  const chosen = (/** @type {{model: string}} */ item) => !model || item.model === model;
  const workers = fleet.workers.filter(chosen).sort((a, b) => a.model.localeCompare(b.model) || b.role.localeCompare(a.role));
  show(byId("workers"), ...workers.map(row));
  const notes = [
    ...(workers.length ? [] : ["No worker is warm."]),
    ...fleet.replicas.filter((r) => chosen(r) && r.desired > r.ready)
      .map((r) => `The load of ${r.model} needs ${r.desired} ${r.role} workers, and has ${r.ready}.`),
    ...fleet.gpu_advice.filter((kind) => kind.suits !== "either").map((kind) => `${kind.name} suits ${kind.suits}.`),
  ];
  show(byId("fleet"), notes.join(" "));
  byId("simulated").hidden = !workers.some((w) => w.simulated);
}
