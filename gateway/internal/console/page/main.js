// Keeps the page up to date, and wires its controls.

import { getActivity, getRequests, getStatus, getUsage, hasKey, Refusal, useKey } from "./api.js";
import { byId, clock, duration, show } from "./dom.js";
import { currentFilters, enableFilters, offer } from "./filters.js";
import { classToShow, showDiagnosis, showDistribution } from "./latency.js";
import { clearAnswer, enablePrompt } from "./prompt.js";
import { longestList, showRequests } from "./requests.js";
import { showTimeline } from "./timeline.js";
import { showUsage, usedKeys } from "./usage.js";
import { showUnknownHealth, showVerdict } from "./verdict.js";
import { showWorkers } from "./workers.js";

const refreshIntervalMs = 1000;
const shortestList = 20;

/** @typedef {{activity: Activity, fleet: FleetStatus, usage: UsageReport, requests: RequestList, at: number}} Snapshot */

/** @type {Snapshot | undefined} the figures on the page */
let drawn;
let listLength = shortestList;
// Each refresh takes the next number. Only the latest refresh may draw, or lead to another.
let latestRefresh = 0;

/** @param {Filters} f @returns {{[parameter: string]: string}} */
function requestQuery(f) {
  const limit = String(listLength);
  // An id is looked for among all requests, whatever the other filters say.
  if (f.request) return { id: f.request, limit };
  const query = { model: f.model, class: f.class, key: f.key, result: f.outcome, limit };
  return f.order === "slowest" ? { ...query, slowest: "true", window_seconds: f.window } : query;
}

/** @param {Filters} filters @returns {Promise<Snapshot>} */
async function read(filters) {
  const [activity, fleet, usage, requests] =
    await Promise.all([getActivity(filters), getStatus(), getUsage(), getRequests(requestQuery(filters))]);
  return { activity, fleet, usage, requests, at: Date.now() };
}

// The chosen model, unless it has no worker and another has.
function modelToAsk() {
  const [chosen, served] = [currentFilters().model, drawn?.fleet.workers.map((w) => w.model) ?? []];
  return served.includes(chosen) ? chosen : served[0] ?? chosen;
}

/** @param {boolean} locked */
function lock(locked) {
  const wasLocked = !byId("login").hidden;
  byId("login").hidden = !locked;
  byId("console").hidden = locked;
  byId("filters").hidden = locked;
  byId("sign-out").hidden = locked || !hasKey();
  if (locked && !wasLocked) byId("secret").focus();
}

/** @param {Snapshot} next @param {Filters} filters @param {boolean} asked */
function draw(next, filters, asked) {
  const { activity, fleet, usage, requests } = next;
  const isFirst = !drawn;
  // What a gateway said before its restart, such as an error about a model or a key, no longer holds.
  const restarted = !!drawn && drawn.usage.since !== usage.since;
  if (restarted) clearAnswer();
  drawn = next;
  lock(false);
  show(byId("state"));
  byId("console").removeAttribute("data-stale");
  offer("model", activity.models);
  offer("key", usedKeys(usage).map((k) => k.key));

  const shown = classToShow(activity, filters.class);
  showVerdict(activity, filters.model, modelToAsk(), hasKey());
  showDiagnosis(shown);
  showDistribution("ttft", "Time to first token", "request", shown.ttft, shown.class);
  showDistribution("itl", "Inter-token latency", "gap", shown.itl, shown.class);
  showTimeline(activity, shown, filters.class, asked || restarted);
  showWorkers(fleet, activity.worker_events, filters.model);
  showRequests(requests, activity.classes, filters, asked || restarted);
  showUsage(usage, filters.key);
  if (isFirst && filters.request) byId("history").scrollIntoView();
}

/** @param {unknown} error */
function showFailure(error) {
  if (error instanceof Refusal && (error.status === 401 || error.status === 403)) {
    show(byId("state"));
    show(byId("refusal"), error.message);
    lock(true);
    return;
  }
  const problem = error instanceof Refusal ? `The gateway answers with an error: ${error.message}.` : "The gateway does not answer.";
  const age = drawn && !byId("console").hidden &&
    ` These figures are from ${clock(drawn.at)}, ${duration((Date.now() - drawn.at) / 1000)} ago.`;
  show(byId("state"), problem, age);
  show(byId("refusal"));
  byId("console").setAttribute("data-stale", "");
  showUnknownHealth();
}

// The page goes on asking after any failure, even of its key, because the gateway may come back with other settings.
/** @param {boolean} asked is true if the operator caused this refresh, and false if the timer did */
async function refresh(asked) {
  const own = ++latestRefresh;
  try {
    const filters = currentFilters();
    const snapshot = (asked || !document.hidden) && await read(filters);
    if (snapshot && own === latestRefresh) draw(snapshot, filters, asked);
  } catch (error) {
    if (own === latestRefresh) showFailure(error);
  }
  setTimeout(() => own === latestRefresh && refresh(false), refreshIntervalMs);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("secret").value);
  byId("secret").value = "";
  refresh(true);
});
byId("sign-out").addEventListener("click", () => {
  useKey("");
  // A reload leaves none of the figures in the page.
  location.reload();
});
byId("more").addEventListener("click", () => {
  listLength = Math.min(longestList, 5 * listLength);
  refresh(true);
});

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";
byId("theme").addEventListener("click", () => {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
});

enableFilters(() => {
  listLength = shortestList;
  refresh(true);
});
enablePrompt(() => ({ model: modelToAsk(), tier: currentFilters().class, classes: drawn?.activity.classes ?? [] }));
refresh(true);
