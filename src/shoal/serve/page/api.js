// The server's HTTP API. Every error that these functions throw has a message that is fit to show.

import { apiKey, askForKey } from "./key.js";

const UNREACHABLE = "The server cannot be reached. Is it still running?";
const CUT_OFF = "The connection to the server was lost before the reply ended.";
const REPORT_TIMEOUT_MS = 8000;

/** Fires "model", whose detail is the served model, or null if the server did not name one. */
export const server = new EventTarget();

const failWith = (message) => () => Promise.reject(new Error(message));

const apiError = (message, details) => Object.assign(new Error(message), details);

/** Sends a GET, or a POST if there is a body, and returns the response. It asks for the key if one is needed.
 * A refusal's error has its `status`, and the API's `code`. */
export async function request(path, { body, signal, timeoutMs } = {}) {
  const headers = {
    ...(body && { "Content-Type": "application/json" }),
    ...(apiKey() && { Authorization: `Bearer ${apiKey()}` }),
  };
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  if (timeoutMs) options.signal = AbortSignal.timeout(timeoutMs);
  const response = await fetch(path, options).catch(failWith(UNREACHABLE));
  if (response.ok) return response;
  const { status } = response;
  if (status === 401) {
    if (await askForKey()) return request(path, { body, signal, timeoutMs });
    throw apiError("The server needs an API key.", { status });
  }
  const { message, code } = (await response.json().catch(() => null))?.error ?? {};
  throw apiError(message ?? `The server answered with status ${status}.`, { status, code });
}

/** Returns the chat model's entry in /v1/models. */
export async function fetchModel(signal) {
  let model = null;
  try {
    const response = await request("v1/models", { signal });
    [model] = (await response.json().catch(failWith(UNREACHABLE))).data;
    return model;
  } finally {
    if (!signal?.aborted) server.dispatchEvent(new CustomEvent("model", { detail: model }));
  }
}

/** Returns the report of /mesh. */
export async function fetchMesh() {
  const response = await request("mesh", { timeoutMs: REPORT_TIMEOUT_MS });
  return response.json().catch(failWith(UNREACHABLE));
}

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(options, signal) {
  const body = { ...options, stream: true, stream_options: { include_usage: true } };
  for await (const line of lines(await request("v1/chat/completions", { body, signal }))) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw apiError(chunk.error.message, { code: chunk.error.code });
    yield chunk;
  }
  throw new Error(CUT_OFF);
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (;;) {
    const { done, value } = await reader.read().catch(failWith(CUT_OFF));
    if (done) return;
    const found = (partial + value).split("\n");
    partial = found.pop();
    yield* found;
  }
}
