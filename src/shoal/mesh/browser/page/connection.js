// One WebSocket to the coordinator, and the worker that serves it. line.py is the other end.
// The socket stays on the page's thread, which is free to answer heartbeats while the worker computes.

import { hex, hmac } from "./hashes.js";

const PIECE = 256 << 10;
const BEAT_MS = 400;
const SILENCE_MS = 15000;

/**
 * Dials, and calls `hear` with each piece of news from the coordinator or the worker, and `ended` once.
 * Returns a function that hangs up for a reason.
 */
export function dial(token, about, hear, ended) {
  const socket = new WebSocket(`${location.protocol.replace("http", "ws")}//${location.host}/socket`);
  socket.binaryType = "arraybuffer";
  let worker, pieces = [], heard = performance.now(), spoke = 0, greeted = false, over = false;
  const watch = setInterval(() => performance.now() - heard > SILENCE_MS && hangUp("its link was silent"), 1000);

  function hangUp(reason) {
    if (over) return;
    over = true;
    clearInterval(watch);
    worker?.terminate();
    socket.onmessage = null;
    socket.close(1000, reason.replace(/[^ -~]/g, "?").slice(0, 120));
    ended();
  }

  function startWorker() {
    const started = new Worker("worker.js", { type: "module" });
    started.onerror = () => hangUp("its worker stopped");
    started.onmessage = ({ data: { message, failure, ...news } }) => {
      if (failure) return hangUp(`its worker failed: ${failure}`);
      for (let start = 0; start < message?.length; start += PIECE) {
        socket.send(joined([[start + PIECE < message.length], message.subarray(start, start + PIECE)]));
      }
      if (!over) hear(news);
    };
    return started;
  }

  async function greet(challenge) {
    socket.send(JSON.stringify({ proof: hex(await hmac(token, `shoal tab ${challenge}`)), ...about }));
    greeted = true;
  }

  socket.onclose = () => hangUp("");
  socket.onmessage = ({ data }) => {
    heard = performance.now();
    if (greeted && heard - spoke > BEAT_MS) {
      spoke = heard;
      socket.send("");
    }
    if (typeof data === "string") {
      const news = JSON.parse(data);
      if (news.challenge) greet(news.challenge);
      return hear(news);
    }
    const piece = new Uint8Array(data);
    pieces.push(piece.subarray(1));
    if (piece[0]) return;
    const message = joined(pieces.splice(0));
    (worker ??= startWorker()).postMessage(message, [message.buffer]);
  };
  return hangUp;
}

function joined(parts) {
  const whole = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let at = 0;
  for (const part of parts) {
    whole.set(part, at);
    at += part.length;
  }
  return whole;
}
