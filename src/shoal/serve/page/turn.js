// Shows one turn: the user's message, and the reply with its reasoning, error and speed.

import { $, copy, fitToText, formatNumber as format, fromTemplate, isComposing, setUpMessageBox, write } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const ENDINGS = new Map([["stopped", "Stopped"], ["length", "Cut off at the token limit"], [null, "Unfinished"]]);

export class TurnView {
  element = fromTemplate("turn");
  #reasoning = new MarkdownView($(".reasoning .markdown", this.element));
  #reply = new MarkdownView($(".reply", this.element));
  #isRunning = false;

  /** `resend` is called with the message that is to replace this turn. */
  constructor(turn, resend) {
    this.turn = turn;
    this.#part(".prompt").textContent = turn.prompt;
    this.#part(".copy").onclick = () => copy(turn.reply, this.#part(".copy"));
    this.#part(".regenerate").onclick = this.#part(".retry").onclick = () => resend(turn.prompt);
    this.#part(".reasoning").ontoggle = () => this.update(this.#isRunning);
    this.#setUpEditor(resend);
  }

  update(isRunning) {
    const { reasoning, reply, error, errorCode, finish, stats } = this.turn;
    this.#isRunning = isRunning;
    this.element.setAttribute("aria-busy", isRunning);
    this.#show(".reasoning", reasoning.trim());
    this.#write("summary span", isRunning && !reply ? "Reasoning…" : "Reasoning");
    if (this.#part(".reasoning").open) this.#reasoning.update(reasoning);
    this.#reply.update(reply);
    this.#show(".error", error);
    this.#write(".error span", error);
    this.#show(".error a", errorCode === "service_unavailable");
    this.#show(".copy", reply && !isRunning);
    this.#show(".regenerate", !error);
    this.#write(".stats", [!isRunning && ENDINGS.get(finish), ...summarise(stats ?? {})].filter(Boolean).join(" · "));
    this.#part(".stats").title = describePrompt(stats ?? {});
  }

  setEditing(isEditing) {
    this.#show(".editor", isEditing);
    this.#show(".asked", !isEditing);
  }

  #setUpEditor(resend) {
    const editor = this.#part(".editor");
    const box = $("textarea", editor);
    setUpMessageBox(box);
    this.#part(".edit").onclick = () => {
      this.setEditing(true);
      box.value = this.turn.prompt;
      fitToText(box);
      box.focus();
    };
    editor.onreset = () => {
      this.setEditing(false);
      this.#part(".edit").focus();
    };
    editor.onkeydown = (event) => {
      if (event.key === "Escape" && !isComposing(event)) editor.reset();
    };
    editor.onsubmit = (event) => {
      event.preventDefault();
      if (box.value.trim()) resend(box.value.trimEnd());
    };
  }

  #part(selector) {
    return $(selector, this.element);
  }

  #show(selector, isShown) {
    this.#part(selector).toggleAttribute("hidden", !isShown);
  }

  #write(selector, text) {
    write(this.#part(selector), text);
  }
}

function summarise({ speed, tokens, isEstimate }) {
  if (isEstimate) return [speed && `about ${format(speed, speed < 10 ? 1 : 0)} tokens/s`];
  return [speed && `${format(speed, 1)} tokens/s`, tokens && `${format(tokens)} ${tokens === 1 ? "token" : "tokens"}`];
}

function describePrompt({ promptTokens, cachedTokens, promptSpeed, tokens, contextLength }) {
  if (!promptTokens) return "";
  return [
    `Prompt: ${format(promptTokens)} tokens, ${format(cachedTokens ?? 0)} of them cached`,
    promptSpeed && `Prefill: ${format(promptSpeed)} tokens/s`,
    contextLength && `Context: ${format(promptTokens + tokens)} of ${format(contextLength)} tokens`,
  ].filter(Boolean).join("\n");
}
