// The headline, which covers every class and outcome, and what takes its place on an empty page or during an outage.

import { byId, duration, html, numberColumns, show, table, time, whole } from "./dom.js";
import { filterLink, listLink } from "./filters.js";

/** @param {Finding} f */
function finding(f) {
  const changes = f.model ? { model: f.model, class: f.class, outcome: f.result } : { class: "", outcome: f.result };
  return html("li", { class: f.severity }, `${f.text} `, f.result && listLink(changes, `Show ${f.result} requests`));
}

const results = /** @type {const} */ (["ok", "late", "failed", "refused", "invalid", "cancelled"]);

/** @param {ClassActivity} c */
function classRow(c) {
  const p95 = (/** @type {Distribution} */ d) =>
    [html("span", { class: d.met === false ? "bad" : "" }, time(d.percentiles_ms?.p95)),
      d.objective_ms !== undefined && html("span", { class: "quiet" }, ` of ${time(d.objective_ms)}`)];
  const count = (/** @type {typeof results[number]} */ outcome) =>
    c.requests[outcome] ? listLink({ class: c.class, outcome }, whole(c.requests[outcome])) : "0";
  const name = c.class ? filterLink({ class: c.class }, c.class) : "not admitted";
  return { id: c.class, cells: [name, p95(c.ttft), p95(c.itl), ...results.map(count)] };
}

/** @param {string} model @param {boolean} needsKey */
function example(model, needsKey) {
  const api = new URL("v1", location.href).href;
  const quoted = (/** @type {string} */ text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const body = JSON.stringify({ model: model || "MODEL", messages: [{ role: "user", content: "Hello" }] });
  const lines = [`curl ${quoted(`${api}/chat/completions`)}`, needsKey && `-H "Authorization: Bearer $BATON_API_KEY"`,
    "-H 'Content-Type: application/json'", `-d ${quoted(body)}`];
  return [html("p", {}, "The OpenAI API is at ", html("span", { class: "id" }, api), ". Try a prompt below, or run:"),
    html("pre", {}, lines.filter(Boolean).join(" \\\n  "))];
}

/** @param {Activity} a @returns {[string, string]} the tone and the text */
function headline(a) {
  const last = a.window_seconds === 60 ? "the last minute" : `the last ${a.window_seconds / 60} minutes`;
  if (a.findings.some((f) => f.severity === "critical")) return ["bad", `Trouble in ${last}`];
  if (a.findings.length > 0) return ["warn", `Warnings in ${last}`];
  if (a.classes.some((c) => c.ttft.count > 0)) return ["good", `Every objective holds, and no request failed in ${last}`];
  return ["", `No first token in ${last}`];
}

/** @param {Activity} a @param {string} chosen the model of the filter @param {string} served a model to ask @param {boolean} needsKey */
export function showVerdict(a, chosen, served, needsKey) {
  const [tone, text] = headline(a);
  const covered = (Date.parse(a.until) - Date.parse(a.since)) / 1000;
  const columns = [{ name: "Class" }, ...numberColumns("TTFT p95", "ITL p95", "OK", "Late", "Failed", "Refused", "Invalid", "Cancelled")];
  show(byId("verdict"),
    html("h2", { class: tone }, text),
    covered < a.window_seconds && html("p", { class: "quiet" }, `The gateway started ${duration(covered)} ago.`),
    chosen && !a.models.includes(chosen) &&
      html("p", { class: "warn" }, `${chosen} has no worker and no request. `, filterLink({ model: "" }, "Show all models")),
    a.findings.length > 0 && html("ul", {}, ...a.findings.map(finding)),
    a.classes.length > 0 && table(columns, a.classes.map(classRow)),
    ...(a.classes.some((c) => c.class) ? [] : example(served, needsKey)));
}

export function showUnknownHealth() {
  show(byId("verdict"), html("h2", { class: "bad" }, "The gateway's health is unknown"),
    html("p", {}, "The figures below are the last that it gave. This page keeps asking."));
}
