// The conversation: sends the draft, streams the answer, and shows what went wrong.
// Here and in the other files, whatever comes from the server enters the page only as text.

import { Answer } from "./answer.js";
import { chatRequest, completionRequest, generate, get, userMessage } from "./api.js";
import { Attachments } from "./attachments.js";
import { copyAsCurl } from "./curl.js";
import { adaptSettings, askForKey, expand, readSettings } from "./settings.js";

const $ = (id) => document.getElementById(id);
const draft = $("draft");
const attachments = new Attachments((refusals) => {
  $("problem").textContent = refusals.join("\n");
  refresh();
});

// What the chat's next request begins with.
let messages = [];
let lastRequest = null;
// The AbortController of the request in flight.
let running = null;

const isChat = () => $("modes").querySelector(":checked").value === "chat";
const thread = () => $(isChat() ? "chat" : "completion");
const hasDraft = () => draft.value !== "" || (isChat() && attachments.images.length > 0);

function draftRequest() {
  const settings = readSettings();
  if (!settings) return null;
  return isChat()
    ? chatRequest([...messages, userMessage(draft.value, attachments.images)], settings)
    : completionRequest(draft.value, settings);
}

async function send() {
  // An image that was pasted just before Enter belongs to this message.
  await attachments.ready;
  if (running) return;
  if (!hasDraft()) return draft.focus();
  const request = draftRequest();
  if (!request) return;
  lastRequest = request;
  running = new AbortController();
  $("problem").textContent = "";
  expand(false);
  await (isChat() ? converse(request) : stream(request, draft.value));
  running = null;
  refresh();
}

async function converse(request) {
  const [text, images] = [draft.value, attachments.take()];
  const question = thread().appendChild($("question").content.firstElementChild.cloneNode(true));
  question.firstElementChild.append(...images.map(({ thumbnail }) => thumbnail));
  question.append(text);
  draft.value = "";

  const answer = await stream(request, "");
  if (answer.hasBegun) {
    const thought = answer.thought ? { reasoning_content: answer.thought } : {};
    const reply = { role: "assistant", content: answer.text, ...thought };
    messages.push(userMessage(text, images), reply);
  } else {
    // Templates want every question answered, so this one goes back to be sent again.
    question.remove();
    draft.value = [text, draft.value].filter(Boolean).join("\n");
    attachments.restore(images);
  }
}

async function stream(request, prompt) {
  const answer = new Answer(prompt);
  thread().append(answer.element);
  $("scroller").scrollTop = 0; // Its end, since it is laid out in reverse.
  refresh();
  try {
    for await (const part of generate(request, running.signal)) answer.add(part);
  } catch (error) {
    if (!running.signal.aborted) report(error);
  }
  if (answer.hasBegun) answer.end(running.signal.aborted ? "stopped" : "failed");
  else answer.element.remove();
  return answer;
}

function report(error) {
  let { message } = error;
  if (error.status === 401) {
    message = lastRequest?.key
      ? "The server refused this API key; correct it and send again"
      : "This server needs an API key; enter it and send again";
    askForKey();
  }
  $("problem").textContent = message;
}

/** Brings the controls in line with the state above. */
function refresh() {
  $("send").textContent = running ? "Stop" : "Send";
  $("modes").disabled = $("clear").disabled = running !== null;
  $("copy").disabled = !hasDraft() && !lastRequest;
  $("chat").hidden = $("system-field").hidden = !isChat();
  $("completion").hidden = isChat();
  attachments.showFor(isChat());
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});

draft.addEventListener("keydown", (event) => {
  // An on-screen keyboard has no Shift+Enter, so there Enter adds a line.
  const addsLine = event.shiftKey || matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || event.isComposing || addsLine) return;
  event.preventDefault();
  send();
});

$("clear").addEventListener("click", () => {
  if (isChat()) {
    messages = [];
    attachments.forgetSent();
  }
  lastRequest = null;
  thread().replaceChildren();
  $("problem").textContent = "";
  refresh();
});

$("copy").addEventListener("click", () => {
  const request = hasDraft() ? draftRequest() : lastRequest;
  if (request) copyAsCurl(request);
});

draft.addEventListener("input", refresh);
$("modes").addEventListener("change", refresh);
refresh();

try {
  const [info, models] = await Promise.all([get("info"), get("v1/models")]);
  adaptSettings(info, models.data);
  attachments.adapt(info);
  refresh();
  $("served").textContent = $("served").title = info.model_id;
} catch (error) {
  report(error);
}
