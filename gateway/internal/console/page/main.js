// Keeps the page up to date, and wires its controls.

import { getActivity, getStatus, Refusal, useKey } from "./api.js";
import { byId, html, show } from "./dom.js";
import { showDistribution, showVerdict } from "./latency.js";
import { enablePrompt } from "./prompt.js";
import { showRequests } from "./requests.js";
import { showWorkers } from "./workers.js";

const refreshIntervalMs = 1000;
const lists = /** @type {const} */ (["recent", "slowest"]);

/** @type {typeof lists[number]} */
let list = "recent";
/** @type {string[]} */
const models = [];
// Each refresh takes the next number. Only the latest refresh may draw, or schedule another.
let latestRefresh = 0;

/** @param {boolean} locked */
function lock(locked) {
  byId("login").hidden = !locked;
  byId("console").hidden = byId("filters").hidden = locked;
}

/** @param {Activity} activity @param {FleetStatus} fleet @param {boolean} asked */
function draw(activity, fleet, asked) {
  lock(false);
  for (const { model } of fleet.workers) {
    if (models.includes(model)) continue;
    models.push(model);
    byId("model").append(html("option", { value: model }, model));
  }
  showVerdict(activity);
  showDistribution("ttft", "Time to first token", "request", activity.ttft, activity.class);
  showDistribution("itl", "Inter-token latency", "gap", activity.itl, activity.class);
  showWorkers(fleet, byId("model").value);
  showRequests(activity, list, asked);
}

/** @param {boolean} asked is true if the operator caused this refresh, and false if the timer did */
async function refresh(asked) {
  const own = ++latestRefresh;
  try {
    if (asked || !document.hidden) {
      const filters = { model: byId("model").value, class: byId("class").value, window_seconds: byId("window").value };
      const [activity, fleet] = await Promise.all([getActivity(filters), getStatus()]);
      if (own !== latestRefresh) return;
      show(byId("state"));
      draw(activity, fleet, asked);
    }
  } catch (error) {
    if (own !== latestRefresh) return;
    if (error instanceof Refusal && (error.status === 401 || error.status === 403)) {
      show(byId("refusal"), error.message);
      lock(true);
      byId("key").focus();
      return;
    }
    show(byId("state"), error instanceof Refusal ? error.message : "The gateway does not answer, so these figures are old.");
  }
  setTimeout(() => own === latestRefresh && refresh(false), refreshIntervalMs);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  byId("key").value = "";
  refresh(true);
});
byId("filters").addEventListener("change", () => refresh(true));
for (const name of lists) {
  byId(name).addEventListener("click", () => {
    list = name;
    for (const other of lists) byId(other).setAttribute("aria-pressed", String(other === name));
    refresh(true);
  });
}

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";
byId("theme").addEventListener("click", () => {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
});

enablePrompt(() => byId("model").value || models[0] || "");
refresh(true);
