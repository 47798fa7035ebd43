// The page: it stays joined to one coordinator after another, and shows what it is doing.
// All that it shows is set as text, since names come from models and from other machines.

import { canRun, describe } from "./device.js";
import { dial } from "./connection.js";
import { forget } from "./weight_cache.js";

const RETRY_MS = 1500;
const DRAW_MS = 200;
const STATES = {
  connecting: "Connecting",
  waiting: "Waiting",
  measuring: "Measuring",
  joined: "Joined",
  compiling: "Preparing",
  loading: "Downloading",
  serving: "Serving",
  training: "Training",
  finished: "Finished",
  lost: "Disconnected",
  refused: "Refused",
  left: "Left",
  unable: "Cannot join",
};
const RESTING = ["refused", "left", "unable"];

const about = describe();
const element = (id) => document.getElementById(id);
let view, hangUp, retry, drawing, edition, wakeLock;

const figure = (x) => x.toLocaleString("en", { maximumFractionDigits: x < 10 ? 1 : 0 });
const mebibytes = (bytes) => `${figure(bytes / 2 ** 20)} MiB`;

function weightsText({ total, downloaded, recalled, seconds }) {
  const rate = downloaded > recalled && seconds ? `, at ${mebibytes(downloaded / seconds)}/s` : "";
  const kept = recalled ? `, ${mebibytes(recalled)} kept from before` : "";
  return `${mebibytes(downloaded + recalled)} of ${mebibytes(total)}${rate}${kept}`;
}

function draw() {
  drawing = clearTimeout(drawing);
  const { state, weights, runs } = view, resting = RESTING.includes(state);
  const texts = {
    name: about.name,
    state: STATES[state],
    detail: view.detail,
    stage: view.stage,
    weights: weights?.total ? weightsText(weights) : "",
    rank: view.rank ? `${view.rank} of ${view.world}` : "–",
    speed: view.gflops ? `${figure(view.gflops)} GFLOP/s` : "–",
    runs: runs ? figure(runs) : "–",
    last: runs ? `${figure(view.lastRun * 1000)} ms` : "–",
    advice: resting ? "" : `Keep this tab open${wakeLock?.released === false ? "" : ", and the screen on"}.`,
  };
  for (const [id, text] of Object.entries(texts)) {
    if (element(id).textContent !== (text ?? "")) element(id).textContent = text ?? "";
  }
  document.body.dataset.state = state;
  element("work").hidden = !view.stage;
  element("progress").hidden = !weights?.total;
  element("progress").value = weights?.total ? (weights.downloaded + weights.recalled) / weights.total : 0;
  element("leave").hidden = resting;
  element("join").hidden = element("forget").hidden = state !== "left";
}

function show(state, detail) {
  view = { state, detail };
  draw();
  keepAwake();
}

/** What follows from the progress of a module's weights. */
function loaded({ name, total, downloaded, recalled }) {
  const done = downloaded + recalled, started = done ? view.weights.started : performance.now();
  const weights = { total, downloaded, recalled, started, seconds: (performance.now() - started) / 1000 };
  if (view.purpose === "training") {
    return { weights, stage: "A replica of the model", state: "training", detail: "On its own share of the data." };
  }
  return done < total
    ? { weights, stage: name, state: "loading", detail: "Fetching the weights of its stage." }
    : { weights, stage: name, state: "serving", detail: "This device runs its part of the model." };
}

function hear({ seconds, weights, edition: theirs, ...news }) {
  const before = view.state;
  if (theirs && (edition ??= theirs) !== theirs) location.reload();
  if (news.state === "measuring") view = {};
  if (weights && view.purpose) news = loaded(weights);
  if (seconds !== undefined && view.purpose) news = { runs: (view.runs ?? 0) + 1, lastRun: seconds };
  Object.assign(view, news);
  if (view.state !== before) draw();
  else if (Object.keys(news).length) drawing ??= setTimeout(draw, DRAW_MS);
}

function ended() {
  hangUp = null;
  if (RESTING.includes(view.state)) return keepAwake();
  if (!view.last && view.state !== "connecting") show("lost", "The coordinator has gone. Looking for the next.");
  retry = setTimeout(connect, RETRY_MS);
}

function connect() {
  hangUp = dial(location.hash.slice(1), about, hear, ended);
}

function leave(reason) {
  show("left", "This device is no longer part of the mesh.");
  clearTimeout(retry);
  hangUp?.(reason);
}

function join() {
  leave("its tab was reloaded");
  if (!canRun()) return show("unable", "This browser has no WebAssembly SIMD. Safari has it from 16.4.");
  if (!location.hash) return show("unable", "The address has no token. Scan the code that the coordinator shows.");
  show("connecting", `Looking for the coordinator at ${location.host}.`);
  connect();
}

/** Browsers grant this only to a visible page on HTTPS, and take it back when the page is hidden. */
async function keepAwake() {
  const held = wakeLock?.released === false;
  if (RESTING.includes(view.state)) return held && wakeLock.release();
  if (held) return;
  const granted = await navigator.wakeLock?.request("screen").catch(() => null);
  if (!granted) return;
  if (wakeLock?.released === false || RESTING.includes(view.state)) return granted.release();
  wakeLock = granted;
  draw();
}

element("leave").onclick = () => leave("it left");
element("join").onclick = join;
element("forget").onclick = () => forget().then(() => show("left", "The kept weights are deleted."));
addEventListener("hashchange", join);
document.addEventListener("visibilitychange", keepAwake);
join();
