// Streams replies into conversations. A reply goes on while the user looks at another conversation or view.

import { fetchModel, streamChat } from "./api.js";
import { changes, load, save } from "./conversations.js";
import { requestOptions, systemPrompt } from "./settings.js";

const MIN_ESTIMATE_MS = 500;

/** The conversations whose last turn is being answered, each with the AbortController of its request. */
const running = new Map();

export const isRunning = (conversation) => running.has(conversation);

export const stop = (conversation) => running.get(conversation)?.abort();

/** Returns the conversation with this id, with any text that has streamed in since it was saved, or null. */
export const find = (id) => [...running.keys()].find((conversation) => conversation.id === id) ?? load(id);

/** Fills in the conversation's last turn, calling `onProgress` as it grows. A failure ends up in the turn. */
export async function answer(conversation, onProgress) {
  const turn = conversation.turns.at(-1);
  const controller = new AbortController();
  running.set(conversation, controller);
  save(conversation);
  try {
    const model = await fetchModel(controller.signal); // The server may have been restarted with another.
    const options = { model: model.id, messages: toMessages(conversation.turns), ...requestOptions() };
    turn.stats.contextLength = model.context_length;
    const countToken = tokenCounter(turn.stats);
    for await (const chunk of streamChat(options, controller.signal)) {
      addChunk(turn, chunk, countToken);
      onProgress();
    }
  } catch (error) {
    const failure = { finish: "error", error: error.message, errorCode: error.code };
    Object.assign(turn, controller.signal.aborted ? { finish: "stopped" } : failure);
  }
  if (running.delete(conversation)) save(conversation);
}

/** Turns as the API's messages. Roles alternate, as many chat templates demand: a message that failed is left out,
 * and one that has no reply for another reason is joined to the next. */
function toMessages(turns) {
  const messages = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
  for (const { prompt, reply, error } of turns) {
    if (error && !reply) continue;
    if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${prompt}`;
    else messages.push({ role: "user", content: prompt });
    if (reply) messages.push({ role: "assistant", content: reply });
  }
  return messages;
}

/** Returns a function to call for each chunk of text, which is about a token. It keeps an estimate in `stats`, until
 * the server's own figures come at the end. */
function tokenCounter(stats) {
  let start;
  return () => {
    const elapsed = performance.now() - (start ??= performance.now());
    Object.assign(stats, { isEstimate: true, tokens: (stats.tokens ?? 0) + 1 });
    if (elapsed >= MIN_ESTIMATE_MS) stats.speed = (1000 * (stats.tokens - 1)) / elapsed;
  };
}

function addChunk(turn, { choices, usage, timings }, countToken) {
  const { delta, finish_reason: finish } = choices?.[0] ?? {};
  turn.reasoning += delta?.reasoning_content ?? "";
  turn.reply += delta?.content ?? "";
  turn.finish = finish ?? turn.finish;
  if (delta?.reasoning_content || delta?.content) countToken();
  if (!usage) return;
  Object.assign(turn.stats, {
    isEstimate: false,
    tokens: usage.completion_tokens,
    speed: timings?.predicted_per_second,
    promptTokens: usage.prompt_tokens,
    cachedTokens: usage.prompt_tokens_details?.cached_tokens,
    promptSpeed: timings?.prompt_per_second,
  });
}

// Deleting a conversation, in any tab, ends its reply.
changes.addEventListener("change", () => {
  for (const [conversation, controller] of running) {
    if (load(conversation.id)) continue;
    running.delete(conversation);
    controller.abort();
  }
});

// A page that is being closed, or that a phone may discard in the background, saves the text so far.
document.addEventListener("visibilitychange", () => document.hidden && [...running.keys()].forEach(save));
