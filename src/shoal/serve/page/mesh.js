// The mesh view: the nodes that serve the model, and how to add one. It polls /mesh while it is on the screen.
// Elements are updated in place, and only where they change, so that nothing flickers and a selection stays.

import { fetchMesh, fetchModel, server } from "./api.js";
import { $, copy, formatNumber, write } from "./dom.js";
import { showNodes } from "./nodes.js";
import { showConversations } from "./sidebar.js";

const POLL_MS = 1000;
const HISTORY_LENGTH = 60;
/** The light margin that a scanner needs around a QR code, in modules. */
const QUIET_ZONE = 4;

const view = $("#mesh");
const rates = [];
let lastCount = null;
let isPolling = false;

const isOnScreen = () => !view.hidden && !document.hidden;

export function setUpMesh() {
  for (const box of view.querySelectorAll(".copyable")) {
    $("button", box).onclick = () => copy($("code", box).textContent, $("button", box));
  }
  document.addEventListener("visibilitychange", pollWhileOnScreen);
  server.addEventListener("model", ({ detail: model }) => model && pollWhileOnScreen());
}

export function openMesh() {
  document.title = "Mesh · Shoal";
  showConversations(null);
  pollWhileOnScreen();
}

async function pollWhileOnScreen() {
  if (isPolling) return;
  isPolling = true;
  while (isOnScreen() && (await poll())) await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  isPolling = false;
  lastCount = null;
}

/** Shows the latest report, and returns whether to ask for another. A user who gave no key is not asked again. */
async function poll() {
  try {
    const report = await fetchMesh();
    show(report);
    setState(report.available ? "ready" : "waiting");
    return true;
  } catch (error) {
    write($("#reason"), error.message);
    write($("#rate"), "–");
    if (error.status === 401) view.dataset.state = "failed";
    else setState("failed");
    return error.status !== 401;
  }
}

/** The header follows when the server goes or returns, perhaps with another model. */
function setState(state) {
  if ((view.dataset.state === "failed") !== (state === "failed")) fetchModel().catch(() => {});
  view.dataset.state = state;
}

function show(report) {
  const serving = report.nodes.filter(({ state }) => state === "serving").length;
  $("#report").hidden = false;
  write($("#reason"), report.reason || (report.available ? "" : "The model is being loaded."));
  write($("#serving"), `${serving} of ${report.nodes.length}`);
  write($("#requests"), formatNumber(report.requests));
  showRate(report.tokens_per_second ?? rateSinceLastPoll(report.generated_tokens));
  showNodes(report);
  showHowToJoin(report.join);
}

function rateSinceLastPoll(tokens) {
  const [before, now] = [lastCount, { tokens, time: performance.now() }];
  lastCount = now;
  return before ? Math.max((1000 * (now.tokens - before.tokens)) / (now.time - before.time), 0) : 0;
}

function showRate(rate) {
  write($("#rate"), formatNumber(rate, rate < 100 ? 1 : 0));
  if (rates.push(rate) > HISTORY_LENGTH) rates.shift();
  const top = Math.max(...rates, 1);
  const points = rates.map((each, index) => `${index / Math.max(rates.length - 1, 1)},${1 - each / top}`);
  $("#history polyline").setAttribute("points", points.join(" "));
}

function showHowToJoin({ command, url, qr_code: rows, hint }) {
  const isNewUrl = $("#join-url code").textContent !== url;
  for (const [id, text] of [["#join-command", command], ["#join-url", url]]) {
    $(id).hidden = !text;
    write($("code", $(id)), text ?? "");
  }
  $("#join-hint").hidden = !hint;
  write($("#join-hint"), hint ?? "");
  $("#qr-code").toggleAttribute("hidden", !rows);
  if (rows && isNewUrl) drawQrCode(rows);
}

function drawQrCode(rows) {
  const size = rows.length + 2 * QUIET_ZONE;
  const runs = rows.flatMap((row, y) => [...row.matchAll(/1+/g)].map((run) => [run.index, y, run[0].length]));
  $("#qr-code").setAttribute("viewBox", `${-QUIET_ZONE} ${-QUIET_ZONE} ${size} ${size}`);
  $("#qr-code path").setAttribute("d", runs.map(([x, y, width]) => `M${x} ${y}h${width}v1h${-width}z`).join(""));
}
