// The server's OpenAI routes. A request is {url, key, body}; both kinds stream the same parts.

// This file is served from ROOT/ui/, and a proxy may put ROOT anywhere.
const ROOT = new URL("..", import.meta.url);

export class ServerError extends Error {
  constructor(message, status) {
    super(status ? `${message} (HTTP ${status})` : message);
    this.status = status;
  }
}

export async function get(route) {
  return (await call(new URL(route, ROOT))).json();
}

/** Without images the content is a plain string, which keeps a copied request short. */
export function userMessage(text, images) {
  if (images.length === 0) return { role: "user", content: text };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}

/** `settings.alternatives` is how many to report with each token, or null for no probabilities. */
export function chatRequest(messages, settings) {
  const { system, alternatives } = settings;
  return request("v1/chat/completions", settings, {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    ...(alternatives !== null && { logprobs: true, top_logprobs: alternatives }),
  });
}

export function completionRequest(prompt, settings) {
  return request("v1/completions", settings, {
    prompt,
    logprobs: settings.alternatives ?? undefined,
  });
}

function request(route, { key, parameters }, fields) {
  const body = { ...fields, ...parameters, stream: true, stream_options: { include_usage: true } };
  return { url: new URL(route, ROOT), key, body: JSON.stringify(body) };
}

/**
 * Yields {time, thought, text, tokens, ending} for each chunk, and last {usage}.
 * A token is {name, probability, alternatives}. Aborting closes the connection, which cancels.
 */
export async function* generate({ url, key, body }, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header takes one character for each byte.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  if (key) headers.Authorization = `Bearer ${keyBytes}`;
  const response = await call(url, { method: "POST", headers, body, signal });

  for await (const { time, data } of events(response)) {
    if (data === "[DONE]") return;
    const { error, choices, usage } = JSON.parse(data);
    if (error) throw new ServerError(error.message, error.http_status_code);
    if (choices.length === 0) yield { usage };
    for (const { delta, text, logprobs, finish_reason: ending } of choices) {
      const [thought, tokens] = [delta?.reasoning_content ?? "", tokensOf(logprobs)];
      yield { time, thought, text: delta?.content ?? text ?? "", tokens, ending };
    }
  }
  throw new Error("The connection closed before the answer ended; see the server's log");
}

async function call(url, options) {
  const response = await fetch(url, options).catch((error) => {
    throw new Error(`Cannot reach ${url}; check that the server is running (${error.message})`);
  });
  if (response.ok) return response;
  // A proxy's error page is not JSON.
  const { error } = await response.json().catch(() => ({}));
  // The error is an object in the openai dialect, and a string in tgi's.
  const message = error?.message ?? error ?? `${url} answered with an error`;
  throw new ServerError(message, response.status);
}

/** The data of server-sent events, and when each arrived. A broken connection ends them. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const time = performance.now();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      yield { time, data: line.slice("data:".length).trim() };
    }
  }
}

function tokensOf(logprobs) {
  if (!logprobs) return [];
  if (logprobs.content) {
    const pair = (entry) => [entry.token, entry.logprob];
    return logprobs.content.map((entry) => token(pair(entry), entry.top_logprobs.map(pair)));
  }
  const { tokens, token_logprobs: chosen, top_logprobs: top } = logprobs;
  return tokens.map((name, index) => token([name, chosen[index]], Object.entries(top[index])));
}

/** From pairs of a name and a log-probability, which is null for minus infinity. */
function token(chosen, others = []) {
  const [name, logprob] = chosen;
  const alternatives = others.filter(([other]) => other !== name).map((other) => token(other));
  return { name, probability: Math.exp(logprob ?? -Infinity), alternatives };
}
