// The page's WebSocket to the coordinator, and the web worker that handles its requests. connection.py is the other end.
// The socket stays on the main thread, so that heartbeats are answered while the web worker computes.

import { hex, hmac } from "./hashes.js";

const CHUNK_BYTES = 256 << 10;
const HEARTBEAT_MS = 400;
const TIMEOUT_MS = 15000;

/**
 * Connects to the coordinator. `onStatus` gets each status update from the coordinator or the web worker, and
 * `onClose` is called once, when the connection ends. Returns a function that disconnects with a given reason.
 */
export function openConnection(token, deviceInfo, onStatus, onClose) {
  const socket = new WebSocket(`${location.protocol.replace("http", "ws")}//${location.host}/socket`);
  socket.binaryType = "arraybuffer";
  let worker, chunks = [], lastReceived = performance.now(), lastSent = 0, authenticated = false, closed = false;
  const watchdog = setInterval(() => performance.now() - lastReceived > TIMEOUT_MS && disconnect("its link was silent"), 1000);

  function disconnect(reason) {
    if (closed) return;
    closed = true;
    clearInterval(watchdog);
    worker?.terminate();
    socket.onmessage = null;
    socket.close(1000, reason.replace(/[^ -~]/g, "?").slice(0, 120));
    onClose();
  }

  function startWorker() {
    const thread = new Worker("worker.js", { type: "module" });
    thread.onerror = () => disconnect("its worker stopped");
    thread.onmessage = ({ data: { message, failure, ...status } }) => {
      if (failure) return disconnect(`its worker failed: ${failure}`);
      for (let start = 0; start < message?.length; start += CHUNK_BYTES) {
        socket.send(concat([[start + CHUNK_BYTES < message.length], message.subarray(start, start + CHUNK_BYTES)]));
      }
      if (!closed) onStatus(status);
    };
    return thread;
  }

  async function authenticate(challenge) {
    socket.send(JSON.stringify({ proof: hex(await hmac(token, `shoal tab ${challenge}`)), ...deviceInfo }));
    authenticated = true;
  }

  socket.onclose = () => disconnect("");
  socket.onmessage = ({ data }) => {
    lastReceived = performance.now();
    if (authenticated && lastReceived - lastSent > HEARTBEAT_MS) {
      lastSent = lastReceived;
      socket.send("");
    }
    if (typeof data === "string") {
      const status = JSON.parse(data);
      if (status.challenge) authenticate(status.challenge);
      return onStatus(status);
    }
    const chunk = new Uint8Array(data);
    chunks.push(chunk.subarray(1));
    if (chunk[0]) return;
    const message = concat(chunks.splice(0));
    (worker ??= startWorker()).postMessage(message, [message.buffer]);
  };
  return disconnect;
}

function concat(parts) {
  const result = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let offset = 0;
  for (const part of parts) {
    result.set(part, offset);
    offset += part.length;
  }
  return result;
}
