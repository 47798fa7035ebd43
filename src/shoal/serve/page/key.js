// The server's API key: it comes from a `#key=...` link or from a dialog, and is kept in the browser.

import { $ } from "./dom.js";
import * as storage from "./storage.js";

const dialog = $("#key");
const input = $("input", dialog);
let answer;

$(".cancel", dialog).onclick = () => dialog.close();

/** Returns the key, or null if there is none that a header could hold. */
export function apiKey() {
  const key = storage.read("key");
  return typeof key === "string" && /^[ -~]+$/.test(key) ? key : null;
}

/** Moves a key from the address bar into the storage, and returns whether there was one. */
export function takeKeyFromAddress() {
  // A plus is part of the key, not a space as in a query string.
  const key = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("key");
  if (key === null) return false;
  history.replaceState(null, "", location.pathname + location.search);
  if (key) storage.write("key", key);
  return true;
}

/** Asks for the key, and resolves to whether one was given. Requests that need it at once share one dialog. */
export function askForKey() {
  return (answer ??= new Promise((resolve) => {
    $(".refused", dialog).hidden = !apiKey();
    dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue) storage.write("key", input.value.trim());
      input.value = "";
      answer = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  }));
}

/** Answers an open dialog with the key that is now stored. */
export function answerWithStoredKey() {
  if (!dialog.open || !apiKey()) return;
  input.value = apiKey();
  dialog.close("connect");
}
