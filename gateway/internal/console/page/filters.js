// The page's filters. They live in its URL, so that a reload, a shared link and the back button keep them.

import { byId, html, show } from "./dom.js";

const controls = /** @type {const} */ (["model", "class", "window", "request", "key", "outcome"]);
const defaultWindow = "300";

// A value that a fixed menu does not offer counts as the default.
/** @param {string} id @param {string} value */
const offered = (id, value) => (Array.from(byId(id).querySelectorAll("option")).some((o) => o.value === value) ? value : "");

/** @returns {Filters} */
export function currentFilters() {
  const query = new URLSearchParams(location.search);
  const get = (/** @type {keyof Filters} */ name) => query.get(name)?.trim() ?? "";
  return {
    model: get("model"), class: offered("class", get("class")), window: offered("window", get("window")) || defaultWindow,
    request: get("request"), key: get("key"), outcome: offered("outcome", get("outcome")), order: get("order"),
  };
}

/** @param {Partial<Filters>} changes */
function urlWith(changes) {
  const filters = { ...currentFilters(), ...changes };
  if (filters.window === defaultWindow) filters.window = "";
  const query = String(new URLSearchParams(Object.entries(filters).filter(([, value]) => value)));
  return query ? `?${query}` : location.pathname;
}

/** @param {Partial<Filters>} changes @param {string} text */
export const filterLink = (changes, text) => html("a", { href: urlWith(changes), "data-filters": "" }, text);

// A link to the list of requests, without the list's present filters.
/** @param {Partial<Filters>} changes @param {string} text */
export const listLink = (changes, text) =>
  html("a", { href: urlWith({ request: "", key: "", outcome: "", order: "", ...changes }), "data-filters": "list" }, text);

/** @param {string} id */
export const requestLink = (id) => html("a", { class: "id", href: `?${new URLSearchParams({ request: id })}`, "data-filters": "list" }, id);

// Fills a menu. The chosen value stays on it even if the gateway does not know it, so that the menu tells what is being shown.
/** @param {"model" | "key"} id @param {string[]} values */
export function offer(id, values) {
  const chosen = currentFilters()[id];
  const option = (/** @type {string} */ value, /** @type {string} */ text) => html("option", { value, "data-id": value }, text);
  show(byId(id), option("", "all"), ...values.map((value) => option(value, value)),
    chosen && !values.includes(chosen) && option(chosen, `${chosen} (unknown)`));
  if (byId(id).value !== chosen) byId(id).value = chosen;
}

function updateControls() {
  const filters = currentFilters();
  for (const id of controls) if (byId(id).value.trim() !== filters[id]) byId(id).value = filters[id];
  byId("recent").setAttribute("aria-pressed", String(filters.order !== "slowest"));
  byId("slowest").setAttribute("aria-pressed", String(filters.order === "slowest"));
}

/** @param {() => void} changed is called after each change of the filters */
export function enableFilters(changed) {
  const apply = () => {
    updateControls();
    changed();
  };
  const go = (/** @type {string} */ url) => {
    history.pushState(null, "", url);
    apply();
  };
  for (const id of controls.filter((id) => id !== "request")) {
    byId(id).addEventListener("change", () => go(urlWith({ [id]: byId(id).value })));
  }
  byId("request").addEventListener("input", () => {
    // The back button undoes a whole search, and not one letter of it.
    if (!currentFilters().request) history.pushState(null, "");
    history.replaceState(null, "", urlWith({ request: byId("request").value.trim() }));
    apply();
  });
  byId("recent").addEventListener("click", () => go(urlWith({ order: "" })));
  byId("slowest").addEventListener("click", () => go(urlWith({ order: "slowest" })));
  document.addEventListener("click", (event) => {
    const link = /** @type {Element} */ (event.target).closest("a[data-filters]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(link.getAttribute("href") ?? "");
    if (link.getAttribute("data-filters") === "list") byId("history").scrollIntoView();
  });
  addEventListener("popstate", apply);
  updateControls();
}
