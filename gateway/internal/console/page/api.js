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
  return (await call(path, { signal: /** @type {TimedSignals} */ (AbortSignal).timeout(10_000) })).json();
}

/** @param {{model: string, class: string, window_seconds: string}} filters @returns {Promise<Activity>} */
export const getActivity = (filters) => get(`activity?${new URLSearchParams(filters)}`);

/** @returns {Promise<FleetStatus>} */
export const getStatus = () => get("status");
