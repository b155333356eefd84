// The prompt box, which sends a chat and shows the answer with its record.

import { call, getRequests } from "./api.js";
import { byId, html } from "./dom.js";
import { detail } from "./requests.js";

const maxTokens = 512;

/** @param {Response} response @returns {AsyncGenerator<StreamLine>} */
async function* lines(response) {
  const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop() ?? "";
    for (const line of whole) if (line) yield JSON.parse(line);
  }
}

/** @typedef {{model: string, tier: string, classes: ClassActivity[]}} Target */

/** @param {Target} target @param {AbortSignal} signal */
async function ask({ model, tier, classes }, signal) {
  const answer = byId("answer");
  const body = JSON.stringify({ model, service_tier: tier, messages: [{ role: "user", content: byId("prompt").value }],
    parameters: { max_tokens: maxTokens } });
  let id = "";
  for await (const { result, error } of lines(await call("chat/stream", { method: "POST", body, signal }))) {
    if (error) throw new Error(error.message);
    id = result?.request_id ?? id;
    answer.append((result?.delta?.reasoning ?? "") + (result?.delta?.text ?? ""));
  }
  const [own] = (await getRequests({ id })).requests;
  if (own) byId("account").append(detail(own, classes));
}

export function clearAnswer() {
  byId("answer").hidden = true;
  byId("answer").replaceChildren();
  byId("account").replaceChildren();
}

/** @param {() => Target} target says whom to ask */
export function enablePrompt(target) {
  const [form, send, stop] = [/** @type {HTMLFormElement} */ (document.getElementById("ask")), byId("send"), byId("stop")];
  // Send keeps its place and its focus during an answer, so that a second click or key press cannot land on Stop.
  const setBusy = (/** @type {boolean} */ busy) => {
    send.setAttribute("aria-disabled", String(busy));
    stop.toggleAttribute("disabled", !busy);
  };
  send.addEventListener("click", (event) => {
    if (event.detail > 1) event.preventDefault();
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (send.getAttribute("aria-disabled") === "true") return;
    const asking = new AbortController();
    stop.onclick = () => asking.abort();
    setBusy(true);
    clearAnswer();
    byId("answer").hidden = false;
    try {
      await ask(target(), asking.signal);
    } catch (error) {
      byId("account").append(html("p", { class: "bad" }, asking.signal.aborted ? "Stopped." : /** @type {Error} */ (error).message));
    }
    setBusy(false);
  });
}
