// The prompt box, which sends a chat and shows the answer with its record.

import { call, getActivity } from "./api.js";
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

/** @param {string} model @param {AbortSignal} signal */
async function ask(model, signal) {
  const [answer, tier] = [byId("answer"), byId("class").value];
  const body = JSON.stringify({ model, service_tier: tier, messages: [{ role: "user", content: byId("prompt").value }],
    parameters: { max_tokens: maxTokens } });
  let id = "";
  for await (const { result, error } of lines(await call("chat/stream", { method: "POST", body, signal }))) {
    if (error) throw new Error(error.message);
    id = result?.request_id ?? id;
    answer.append((result?.delta?.reasoning ?? "") + (result?.delta?.text ?? ""));
  }
  const activity = await getActivity({ model, class: tier, window_seconds: "60" });
  const own = activity.recent.find((s) => s.request_id === id);
  if (own) byId("account").append(detail(own, activity));
}

/** @param {() => string} model returns the name of the model to ask */
export function enablePrompt(model) {
  const [form, send, stop] = [/** @type {HTMLFormElement} */ (document.getElementById("ask")), byId("send"), byId("stop")];
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (send.hidden) return;
    const asking = new AbortController();
    stop.onclick = () => asking.abort();
    [send.hidden, stop.hidden, byId("answer").hidden] = [true, false, false];
    byId("answer").replaceChildren();
    byId("account").replaceChildren();
    try {
      await ask(model(), asking.signal);
    } catch (error) {
      byId("account").append(html("p", { class: "bad" }, asking.signal.aborted ? "Stopped." : /** @type {Error} */ (error).message));
    }
    [send.hidden, stop.hidden] = [false, true];
  });
}
