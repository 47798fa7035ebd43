// The page's main script, which joins one coordinator after another and displays this device's status.
// Everything is displayed as text and never as HTML, since names come from models and from other machines.

import { hasSimd, describeDevice } from "./device.js";
import { openConnection } from "./connection.js";
import { clearCache } from "./weight_cache.js";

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
// In these states the page does not try to reconnect.
const STOPPED_STATES = ["refused", "left", "unable"];

const deviceInfo = describeDevice();
const element = (id) => document.getElementById(id);
let view, disconnect, retryTimer, drawTimer, pageVersion, wakeLock;

const formatNumber = (x) => x.toLocaleString("en", { maximumFractionDigits: x < 10 ? 1 : 0 });
const mebibytes = (bytes) => `${formatNumber(bytes / 2 ** 20)} MiB`;

function weightsText({ total, downloaded, cached, seconds }) {
  const rate = downloaded > cached && seconds ? `, at ${mebibytes(downloaded / seconds)}/s` : "";
  const fromCache = cached ? `, ${mebibytes(cached)} from the cache` : "";
  return `${mebibytes(downloaded + cached)} of ${mebibytes(total)}${rate}${fromCache}`;
}

/** While serving, the page shows all the stages that it still holds, in place of the last one that it loaded. */
function heldStages() {
  const { state, stages, stage, weights } = view;
  if (state !== "serving" || !stages) return {};
  if (!stages.length) return { state: "joined", detail: "This device is not needed just now.", stage: "", weights: null };
  return { stage: [...new Set(stages)].join("\n"), weights: stages.includes(stage) ? weights : null };
}

function draw() {
  drawTimer = clearTimeout(drawTimer);
  const { state, detail, stage, weights, runs } = { ...view, ...heldStages() };
  const stopped = STOPPED_STATES.includes(state);
  const texts = {
    name: deviceInfo.name,
    state: STATES[state],
    detail,
    stage,
    weights: weights?.total ? weightsText(weights) : "",
    rank: view.rank ? `${view.rank} of ${view.world}` : "–",
    speed: view.gflops ? `${formatNumber(view.gflops)} GFLOP/s` : "–",
    runs: runs ? formatNumber(runs) : "–",
    last: runs ? `${formatNumber(view.lastRun * 1000)} ms` : "–",
    advice: stopped ? "" : `Keep this tab open${wakeLock?.released === false ? "" : ", and the screen on"}.`,
  };
  for (const [id, text] of Object.entries(texts)) {
    if (element(id).textContent !== (text ?? "")) element(id).textContent = text ?? "";
  }
  document.body.dataset.state = state;
  element("work").hidden = !stage;
  element("progress").hidden = !weights?.total;
  element("progress").value = weights?.total ? (weights.downloaded + weights.cached) / weights.total : 0;
  element("leave").hidden = stopped;
  element("join").hidden = element("forget").hidden = state !== "left";
}

function show(state, detail) {
  view = { state, detail };
  draw();
  keepAwake();
}

/** Returns the status update that corresponds to a progress report on loading a module's weights. */
function loadingStatus({ name, total, downloaded, cached }) {
  const done = downloaded + cached, started = done ? view.weights.started : performance.now();
  const weights = { total, downloaded, cached, started, seconds: (performance.now() - started) / 1000 };
  if (view.purpose === "training") {
    return { weights, stage: "A replica of the model", state: "training", detail: "On its own share of the data." };
  }
  return done < total
    ? { weights, stage: name, state: "loading", detail: "Fetching the weights of its stage." }
    : { weights, stage: name, state: "serving", detail: "This device runs its part of the model." };
}

function onStatus({ seconds, weights, edition: version, ...update }) {
  const before = view.state;
  if (version && (pageVersion ??= version) !== version) location.reload();
  if (update.state === "measuring") view = {};
  if (weights && view.purpose) update = loadingStatus(weights);
  if (seconds !== undefined && view.purpose) update = { runs: (view.runs ?? 0) + 1, lastRun: seconds };
  Object.assign(view, update);
  if (view.state !== before) draw();
  else if (Object.keys(update).length) drawTimer ??= setTimeout(draw, DRAW_MS);
}

function onClose() {
  disconnect = null;
  if (STOPPED_STATES.includes(view.state)) return keepAwake();
  if (!view.final && view.state !== "connecting") show("lost", "Looking for the coordinator again.");
  retryTimer = setTimeout(connect, RETRY_MS);
}

function connect() {
  disconnect = openConnection(location.hash.slice(1), deviceInfo, onStatus, onClose);
}

function leave(reason) {
  show("left", "This device is no longer part of the mesh.");
  clearTimeout(retryTimer);
  disconnect?.(reason);
}

function join() {
  leave("its tab was reloaded");
  if (!hasSimd()) return show("unable", "This browser has no WebAssembly SIMD. Safari has it from 16.4.");
  if (!location.hash) return show("unable", "The address has no token. Scan the code that the coordinator shows.");
  show("connecting", `Looking for the coordinator at ${location.host}.`);
  connect();
}

/** Holds a screen wake lock while the page is active. Browsers grant one only to a visible page on HTTPS. */
async function keepAwake() {
  const locked = wakeLock?.released === false;
  if (STOPPED_STATES.includes(view.state)) return locked && wakeLock.release();
  if (locked) return;
  const granted = await navigator.wakeLock?.request("screen").catch(() => null);
  if (!granted) return;
  if (wakeLock?.released === false || STOPPED_STATES.includes(view.state)) return granted.release();
  wakeLock = granted;
  draw();
}

element("leave").onclick = () => leave("it left");
element("join").onclick = join;
element("forget").onclick = () => clearCache().then(() => show("left", "The cached weights are deleted."));
addEventListener("hashchange", join);
document.addEventListener("visibilitychange", keepAwake);
join();
