// JSON values in localStorage. What a full or disabled storage refuses is kept in memory until the tab closes.

import { notify } from "./dom.js";

const PREFIX = "shoal.";

const unsaved = new Map();

function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

/** Returns a value, or null if it is missing or is not JSON. The caller checks its shape. */
export const read = (key) => attempt(() => JSON.parse(unsaved.get(key) ?? localStorage.getItem(PREFIX + key)));

export function write(key, value) {
  const text = JSON.stringify(value);
  try {
    localStorage.setItem(PREFIX + key, text);
    unsaved.delete(key);
  } catch (error) {
    if (!unsaved.has(key)) notify(`${explain(error)} Until then, changes last only while this tab is open.`);
    unsaved.set(key, text);
  }
}

const explain = (error) =>
  error.name === "QuotaExceededError"
    ? "This browser's storage is full: delete some conversations."
    : "This browser's storage is off: allow this site to keep data.";

/** Removes a value, and uses the freed space for the values that did not fit. */
export function remove(key) {
  unsaved.delete(key);
  attempt(() => localStorage.removeItem(PREFIX + key));
  for (const waiting of [...unsaved.keys()]) write(waiting, read(waiting));
}

export function keys() {
  const stored = (attempt(() => Object.keys(localStorage)) ?? []).filter((key) => key.startsWith(PREFIX));
  return [...new Set([...stored.map((key) => key.slice(PREFIX.length)), ...unsaved.keys()])];
}

/** Calls `listener` whenever another tab may have changed the storage. */
export function onOutsideChange(listener) {
  addEventListener("storage", listener);
  addEventListener("pageshow", (event) => event.persisted && listener());
}
