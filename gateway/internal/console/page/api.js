// Calls to the gateway's REST API. The operator's key is kept only for as long as the browser tab is open.

export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {string} key */
export function useKey(key) {
  sessionStorage.setItem("key", key.trim());
}

export const hasKey = () => !!sessionStorage.getItem("key");

/** @param {string} path @param {RequestInit} options */
export async function call(path, options) {
  const key = sessionStorage.getItem("key");
  if (key && /[^ -~]/.test(key)) throw new Refusal(401, "A key has only ASCII letters, digits and signs.");
  const response = await fetch(`baton/v1/${path}`, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const keyProblem = key ? "That key is wrong." : "This gateway has keys. Its console needs the one from --operator-key.";
  const message = response.status === 401 ? keyProblem : (body.error ?? body).message;
  throw new Refusal(response.status, message ?? response.statusText);
}

/** @param {string} path */
async function get(path) {
  return (await call(path, { signal: /** @type {TimedSignals} */ (AbortSignal).timeout(5000) })).json();
}

/** @param {Filters} f @returns {Promise<Activity>} */
export const getActivity = (f) =>
  get(`activity?${new URLSearchParams({ model: f.model, class: f.class, window_seconds: f.window || "0" })}`);

/** @param {{[parameter: string]: string}} query @returns {Promise<RequestList>} */
export const getRequests = (query) => get(`requests?${new URLSearchParams(query)}`);

/** @returns {Promise<FleetStatus>} */
export const getStatus = () => get("status");

/** @returns {Promise<UsageReport>} */
export const getUsage = () => get("usage");
