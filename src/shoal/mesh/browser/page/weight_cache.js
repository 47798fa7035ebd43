// The tab's weight cache in IndexedDB, keyed by SHA-256. Any error counts as a miss, and the weights are sent again.

import { hex, sha256 } from "./hashes.js";

const STORE = "weights";
const OPEN_TIMEOUT_MS = 3000;

let database, digests, pendingWrite;

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("shoal", 1);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
    setTimeout(reject, OPEN_TIMEOUT_MS);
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

/** Returns the cached digests from memory, since an IndexedDB read would wait for the last write and stall downloads. */
const cachedDigests = () =>
  (digests ??= transact("readonly", (store) => store.getAllKeys()).then((keys) => new Set(keys), () => new Set()));

/** Returns the cached bytes with this digest, or null if they are missing or corrupt. */
export async function cacheGet(digest) {
  if (!(await cachedDigests()).has(digest)) return null;
  const bytes = await transact("readonly", (store) => store.get(digest)).catch(() => null);
  return bytes instanceof Uint8Array && hex(await sha256(bytes)) === digest ? bytes : null;
}

/** Starts to write a block to the cache once the previous write has finished. A full cache is cleared. */
export async function cachePut(digest, bytes) {
  await pendingWrite;
  (await cachedDigests()).add(digest);
  pendingWrite = transact("readwrite", (store) => store.put(bytes.slice(), digest)).catch(
    (error) => error?.name === "QuotaExceededError" && clearCache(),
  );
}

export const clearCache = () => transact("readwrite", (store) => store.clear()).catch(() => {});
