// The sidebar's list of conversations.

import { list, remove, save, titleOf } from "./conversations.js";
import { $, create, fromTemplate, notify } from "./dom.js";
import { find } from "./replies.js";

export const addressOf = ({ id }) => `#${new URLSearchParams({ chat: id })}`;

export function showConversations(openId) {
  const periods = Map.groupBy(list(), ({ updated }) => periodOf(updated));
  $("#conversations").replaceChildren(
    ...[...periods].flatMap(([period, conversations]) => [
      create("h2", { textContent: period }),
      ...conversations.map((conversation) => row(conversation, conversation.id === openId)),
    ]),
  );
}

function periodOf(time) {
  const daysAgo = (days) => new Date().setHours(-24 * days, 0, 0, 0);
  if (time >= daysAgo(0)) return "Today";
  if (time >= daysAgo(1)) return "Yesterday";
  return time >= daysAgo(7) ? "Last 7 days" : "Older";
}

function row(conversation, isOpen) {
  const element = fromTemplate("conversation");
  const title = titleOf(conversation);
  Object.assign($("a", element), { href: addressOf(conversation), textContent: title });
  if (isOpen) $("a", element).setAttribute("aria-current", "page");
  Object.assign($("button", element), { title: "Delete", ariaLabel: `Delete: ${title}` });
  $("button", element).onclick = () => deleteWithUndo(conversation.id);
  return element;
}

function deleteWithUndo(id) {
  const deleted = structuredClone(find(id));
  remove(id);
  notify("The conversation is deleted.", () => save(deleted));
  $("#notice .undo").focus();
}
