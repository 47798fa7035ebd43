// Small pieces of interface that any view can use: templates, notices, the clipboard and text boxes.

const COPIED_MS = 1500;
const UNDO_MS = 8000;

export const $ = (selector, parent = document) => parent.querySelector(selector);

export const fromTemplate = (name) => $(`#${name}-template`).content.firstElementChild.cloneNode(true);

export const create = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** Sets an element's text only if that changes it, since setting it ends a selection. */
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const formatNumber = (number, digits = 0) => Number(number).toLocaleString("en", { maximumFractionDigits: digits });

/** Whether typing is likely to need an on-screen keyboard, which covers the page and has no Shift-Enter. */
export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

let noticeTimer;

/** Shows a notice until it is dismissed. One that offers to undo something goes away by itself. */
export function notify(text, undo) {
  const notice = $("#notice");
  clearTimeout(noticeTimer);
  notice.hidePopover();
  notice.showPopover();
  $("p", notice).textContent = text;
  $(".undo", notice).hidden = !undo;
  $(".undo", notice).onclick = () => {
    notice.hidePopover();
    undo();
  };
  if (undo) noticeTimer = setTimeout(() => notice.hidePopover(), UNDO_MS);
}

/** Copies text, and shows a tick on the button. `navigator.clipboard` does not exist over plain HTTP. */
export function copy(text, button) {
  const box = create("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(box);
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  button.focus({ preventScroll: true });
  if (!isCopied) return notify("The browser did not allow copying.");
  $("use", button).setAttribute("href", "#icon-copied");
  setTimeout(() => $("use", button).setAttribute("href", "#icon-copy"), COPIED_MS);
}

/** Whether a key belongs to an input method. Safari ends the composition first, and leaves only the code 229. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Makes a text box grow with its text, and submit its form on Enter. */
export function setUpMessageBox(box) {
  box.addEventListener("input", () => fitToText(box));
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    if (isTouchScreen() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}

export function fitToText(box) {
  // The form keeps its height meanwhile, or the page would scroll while the box is collapsed.
  box.form.style.minHeight = `${box.form.offsetHeight}px`;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
  box.form.style.minHeight = "";
}
