// The chat view: the open conversation, and the composer under it.

import { changes, newConversation, newTurn, titleOf } from "./conversations.js";
import { $, fitToText, isComposing, isTouchScreen, setUpMessageBox } from "./dom.js";
import { answer, find, isRunning, stop } from "./replies.js";
import { followEnd } from "./scrolling.js";
import { addressOf, showConversations } from "./sidebar.js";
import { TurnView } from "./turn.js";

// The model often runs on this CPU, so a streaming reply is drawn a few times a second, and less often if that is slow.
const MIN_DRAW_INTERVAL_MS = 110;
const MAX_DRAW_INTERVAL_MS = 1500;
const DRAW_SHARE = 0.06;

const box = $("#message");
const goToEnd = followEnd($("#scroller"), $("#transcript"), $("#latest"));
const turnViews = [];
let conversation = newConversation();
let isDrawPending = false;
let nextDrawTime = 0;

export function setUpChat() {
  setUpMessageBox(box);
  box.addEventListener("input", drawComposer);
  $("#composer").onsubmit = (event) => {
    event.preventDefault();
    if (!box.value.trim() || isRunning(conversation)) return;
    send(box.value.trimEnd());
    box.value = "";
    fitToText(box);
  };
  $("#stop").onclick = () => {
    stop(conversation);
    focusComposer();
  };
  $("#chat").addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !isComposing(event)) stop(conversation);
  });
  changes.addEventListener("change", refresh);
}

/** Opens the conversation with this id, or a new one if there is none. */
export function openChat(id) {
  conversation = find(id) ?? newConversation();
  refresh();
  goToEnd();
  focusComposer();
}

function focusComposer() {
  if (!isTouchScreen()) box.focus();
}

async function send(prompt) {
  const asked = conversation;
  const turn = newTurn(prompt);
  turnViews.at(-1)?.setEditing(false);
  asked.turns.push(turn);
  $("#announcement").textContent = "";
  const answered = answer(asked, () => asked === conversation && drawSoon());
  goToEnd();
  focusComposer();
  await answered;
  if (asked === conversation && !turn.error) $("#announcement").textContent = "The reply has ended.";
}

function resend(prompt) {
  conversation.turns.pop();
  send(prompt);
}

/** Catches up with the storage, where this tab or another may have changed or deleted the open conversation. */
function refresh() {
  const latest = find(conversation.id);
  if (conversation.updated && latest?.updated !== conversation.updated) conversation = latest ?? newConversation();
  const isNew = !conversation.turns.length;
  if (!$("#chat").hidden) {
    history.replaceState(null, "", isNew ? location.pathname + location.search : addressOf(conversation));
    document.title = isNew ? "Shoal" : `${titleOf(conversation)} · Shoal`;
  }
  showConversations($("#chat").hidden ? null : conversation.id);
  drawTurns();
  drawComposer();
}

function drawTurns() {
  const { turns } = conversation;
  const firstStale = turnViews.findIndex((view, index) => view.turn !== turns[index]);
  if (firstStale >= 0) for (const view of turnViews.splice(firstStale)) view.element.remove();
  for (const turn of turns.slice(turnViews.length)) {
    turnViews.push(new TurnView(turn, resend));
    $("#transcript").append(turnViews.at(-1).element);
  }
  for (const view of turnViews) view.update(view === turnViews.at(-1) && isRunning(conversation));
}

function drawComposer() {
  $("#stop").hidden = !isRunning(conversation);
  $("#send").hidden = isRunning(conversation);
  $("#send").disabled = !box.value.trim();
}

/** Draws the last turn at a coming frame. A tab in the background has no frames, and draws nothing. */
function drawSoon() {
  if (isDrawPending) return;
  isDrawPending = true;
  setTimeout(requestAnimationFrame, nextDrawTime - performance.now(), () => {
    const start = performance.now();
    isDrawPending = false;
    turnViews.at(-1)?.update(isRunning(conversation));
    $("#transcript").getBoundingClientRect(); // This forces the layout, so that it is timed too.
    const end = performance.now();
    nextDrawTime = end + Math.min(Math.max((end - start) / DRAW_SHARE, MIN_DRAW_INTERVAL_MS), MAX_DRAW_INTERVAL_MS);
  });
}
