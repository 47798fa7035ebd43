// Conversations in the browser's storage. Each has its own key, so tabs that write different ones never collide.
//
// A conversation is {id, updated, turns}, where `updated` is the time of its last save. A turn is
// {prompt, reasoning, reply, finish, error, errorCode, stats}. Its `finish` is the API's finish reason, "stopped",
// "error", or null if the reply has not ended.

import * as storage from "./storage.js";

const PREFIX = "chat.";
const TITLE_LENGTH = 80;

/** Fires "change" when this tab or another has saved or deleted a conversation. */
export const changes = new EventTarget();

const announceChange = () => changes.dispatchEvent(new Event("change"));
storage.onOutsideChange(announceChange);

// `crypto.randomUUID` does not exist over plain HTTP.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export const newConversation = () => ({ id: newId(), updated: 0, turns: [] });

export const newTurn = (prompt) => ({ prompt, reasoning: "", reply: "", finish: null, error: "", stats: {} });

export const titleOf = ({ turns }) => turns[0].prompt.slice(0, TITLE_LENGTH).trim();

const isTurn = (turn) => ["prompt", "reasoning", "reply", "error"].every((name) => typeof turn?.[name] === "string");

/** Returns a stored conversation, or null if it is missing or corrupt. */
export function load(id) {
  const { updated, turns } = storage.read(PREFIX + id) ?? {};
  const isValid = Number.isFinite(updated) && Array.isArray(turns) && turns.length && turns.every(isTurn);
  return isValid ? { id, updated, turns } : null;
}

/** Returns all conversations, the latest first. */
export function list() {
  const ids = storage.keys().filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
  return ids.map(load).filter(Boolean).sort((a, b) => b.updated - a.updated);
}

/** Saves a conversation. If another tab has changed it meanwhile, this one gets a new id, so that both survive. */
export function save(conversation) {
  const stored = load(conversation.id);
  if (stored && stored.updated !== conversation.updated) conversation.id = newId();
  conversation.updated = Math.max(Date.now(), conversation.updated + 1);
  storage.write(PREFIX + conversation.id, { updated: conversation.updated, turns: conversation.turns });
  announceChange();
}

export function remove(id) {
  storage.remove(PREFIX + id);
  announceChange();
}
