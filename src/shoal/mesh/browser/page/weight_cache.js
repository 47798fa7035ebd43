// Weights by their digests, in IndexedDB. It is only ever a short cut: whatever goes wrong, they are sent again.

import { hex, sha256 } from "./hashes.js";

const STORE = "weights";
const PATIENCE_MS = 3000;

let database, listing, writing;

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("shoal", 1);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
    setTimeout(reject, PATIENCE_MS);
  });
}

async function transact(mode, action) {
  const transaction = (await (database ??= open())).transaction(STORE, mode, { durability: "relaxed" });
  const request = action(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** The digests that it has. A read would wait for the last write, and hold up the download. */
const known = () =>
  (listing ??= transact("readonly", (store) => store.getAllKeys()).then((keys) => new Set(keys), () => new Set()));

/** The bytes, or null if they are absent or damaged. */
export async function recall(digest) {
  if (!(await known()).has(digest)) return null;
  const bytes = await transact("readonly", (store) => store.get(digest)).catch(() => null);
  return bytes instanceof Uint8Array && hex(await sha256(bytes)) === digest ? bytes : null;
}

/** Starts to write the bytes, once the ones before are written. */
export async function keep(digest, bytes) {
  await writing;
  (await known()).add(digest);
  writing = transact("readwrite", (store) => store.put(bytes.slice(), digest)).catch(
    (error) => error?.name === "QuotaExceededError" && forget(),
  );
}

export const forget = () => transact("readwrite", (store) => store.clear()).catch(() => {});
