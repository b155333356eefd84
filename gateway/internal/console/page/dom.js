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

// Gives an element these children by changing only what differs, so that focus, hover and selected text survive a refresh.
/** @param {Element} parent @param {Child[]} children */
export function show(parent, ...children) {
  patchChildren(parent, fill(/** @type {Element} */ (parent.cloneNode()), {}, children));
}

// An old node stands for a new one if it is of the same kind and has the same data-id.
/** @param {Node} node */
const identity = (node) => `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-id") : ""}`;

/** @param {Node} parent @param {Node} wanted */
function patchChildren(parent, wanted) {
  /** @type {Map<string, ChildNode[]>} */
  const unused = new Map();
  for (const node of Array.from(parent.childNodes)) {
    const alike = unused.get(identity(node)) ?? [];
    alike.push(node);
    unused.set(identity(node), alike);
  }
  const nodes = Array.from(wanted.childNodes, (node) => patch(unused.get(identity(node))?.shift(), node));
  // A node loses its focus if it is moved, so the ones that go must be out of the way first.
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {ChildNode | undefined} old @param {ChildNode} wanted */
function patch(old, wanted) {
  if (!old) return wanted;
  if (old.isEqualNode(wanted)) return old;
  if (!(old instanceof Element && wanted instanceof Element)) {
    old.nodeValue = wanted.nodeValue;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    // The content policy refuses a style attribute, but not the same through the style object.
    if (name === "style") /** @type {HTMLElement} */ (old).style.cssText = value ?? "";
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, wanted);
  return old;
}

// Whether the user is reading a list, so that its rows must not move.
/** @param {Element} list */
export const inUse = (list) => list.matches(":hover") || !!list.querySelector(":focus-visible, details[open]");

/** @typedef {{name: string, kind?: "number" | "prose"}} Column */

// Each cell has its column's name, which a narrow screen shows in place of the head.
/** @param {Column[]} columns @param {{id: string, cells: (Child | Child[])[]}[]} rows */
export function table(columns, rows) {
  const cell = (/** @type {Child | Child[]} */ content, /** @type {number} */ i) =>
    html("td", { class: columns[i].kind ?? "", "data-label": columns[i].name }, ...[content].flat());
  return html("table", {},
    html("thead", {}, html("tr", {}, ...columns.map((column) => html("th", { class: column.kind ?? "" }, column.name)))),
    html("tbody", {}, ...rows.map((row) => html("tr", { "data-id": row.id }, ...row.cells.map(cell)))));
}

/** @param {string[]} names @returns {Column[]} */
export const numberColumns = (...names) => names.map((name) => ({ name, kind: "number" }));

/** @param {number} count */
export const whole = (count) => count.toLocaleString("en");

/** @param {string | number} when */
export const clock = (when) => new Date(when).toLocaleTimeString("en-GB");

// The time of day, with the date unless that is today.
/** @param {string} when */
export const moment = (when) =>
  new Date(when).toDateString() === new Date().toDateString() ? clock(when) : new Date(when).toLocaleString("en-GB");

/** @param {number} seconds */
export const duration = (seconds) => (seconds < 120 ? `${Math.round(seconds)} s` : `${Math.round(seconds / 60)} min`);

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
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
