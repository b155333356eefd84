// Helpers that build elements and format numbers. A string only ever becomes a text node or an attribute value, never markup.

/** @typedef {Node | string | false | undefined} Child */
/** @typedef {{[name: string]: string | number}} Attributes */

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Child[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement & {value: string}} */ (document.getElementById(id));

// Replaces an element's children unless they are unchanged, so that the user's text selection survives a refresh.
/** @param {Element} parent @param {Child[]} children */
export function show(parent, ...children) {
  const next = fill(/** @type {Element} */ (parent.cloneNode()), {}, children);
  if (!next.isEqualNode(parent)) parent.replaceChildren(...Array.from(next.childNodes));
}

/** @param {number} value */
export const rounded = (value) =>
  value.toLocaleString("en", value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: value >= 10 ? 3 : 2 });

/** @param {number | undefined} ms */
export const time = (ms) => (ms === undefined ? "–" : ms >= 10_000 ? `${rounded(ms / 1000)} s` : `${rounded(ms)} ms`);

/** @param {number} ratio */
export const percent = (ratio) => `${Math.round(100 * ratio)}%`;

/** @param {number} count */
export function bytes(count) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(count) / 10)));
  return `${rounded(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {string} name */
export const spaced = (name) => name.replaceAll("_", " ");

/** @param {number} count @param {string} noun */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
