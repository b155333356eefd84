// What each API key has used.

import { byId, html, moment, numberColumns, percent, rounded, show, table, whole } from "./dom.js";
import { listLink } from "./filters.js";

const shownKeys = 20;

/** @param {UsageReport} report */
export const usedKeys = (report) => report.keys.filter((k) => k.requests + k.limited_requests > 0);

/** @param {UsageReport} report @param {string} chosen a key that is shown however little it has used */
export function showUsage(report, chosen) {
  const keys = usedKeys(report).sort((a, b) => b.device_seconds - a.device_seconds || b.generated_tokens - a.generated_tokens);
  const allSeconds = keys.reduce((sum, k) => sum + k.device_seconds, 0);
  // Device time and energy are 0 where no worker measures them.
  const rows = keys.filter((k, i) => i < shownKeys || k.key === chosen).map((k) => ({ id: k.key, cells: [
    listLink({ key: k.key }, k.key), ...[k.requests, k.limited_requests, k.prompt_tokens, k.cached_tokens, k.generated_tokens].map(whole),
    k.device_seconds ? `${rounded(k.device_seconds)} s (${percent(k.device_seconds / allSeconds)})` : "–",
    k.energy_joules ? `${rounded(k.energy_joules)} J` : "–",
  ] }));
  const columns = [{ name: "Key" },
    ...numberColumns("Requests", "Limited", "Prompt tokens", "Cached", "Generated", "Device time", "Energy")];
  byId("usage").hidden = keys.length === 0;
  show(byId("usage"),
    html("div", { class: "title" }, html("h2", {}, "Usage by key"),
      html("span", { class: "quiet" }, `all models, since the gateway started at ${moment(report.since)}`)),
    table(columns, rows),
    keys.length > rows.length &&
      html("p", { class: "quiet" }, `Choose one of the other ${keys.length - rows.length} under Requests to see it.`));
}
