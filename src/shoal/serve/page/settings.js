// The settings dialog. Its form is the only list of settings: a number's field is named as in the API.

import { server } from "./api.js";
import { $ } from "./dom.js";
import * as storage from "./storage.js";

const dialog = $("#settings");
const form = $("form", dialog);
const numbers = [...form.querySelectorAll("[type=number]")];

/** The options of a chat completion that the user has set. The server fills in the rest. */
export function requestOptions() {
  const given = numbers.filter((field) => field.value && field.validity.valid);
  const options = Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber]));
  const reasoning = form.elements.reasoning.value;
  return reasoning ? { ...options, chat_template_kwargs: { enable_thinking: reasoning === "on" } } : options;
}

export const systemPrompt = () => form.elements.system.value.trim();

export function setUpSettings() {
  $("#open-settings").onclick = () => {
    $("#sidebar").hidePopover();
    dialog.showModal();
    $("h2", dialog).focus(); // In the first field, the focus would open a phone's keyboard.
  };
  form.oninput = save;
  form.onreset = () => setTimeout(save); // The fields are cleared after the event.
  dialog.onclose = load;
  server.addEventListener("model", ({ detail: model }) => showDefaults(model?.default_sampling ?? {}));
  storage.onOutsideChange(() => dialog.open || load());
  load();
}

function save() {
  const valid = [...new FormData(form)].filter(([name]) => $(`[name=${name}]`, form).validity.valid);
  storage.write("settings", Object.fromEntries(valid));
  applyTheme();
}

function load() {
  const saved = storage.read("settings");
  for (const name of new FormData(form).keys()) {
    form.elements[name].value = typeof saved?.[name] === "string" ? saved[name] : "";
  }
  applyTheme();
}

function applyTheme() {
  document.documentElement.dataset.theme = form.elements.theme.value;
}

function showDefaults(defaults) {
  for (const field of numbers) {
    field.dataset.unset ??= field.placeholder || "Default";
    const value = defaults[field.name] ?? null;
    field.placeholder = value === null ? field.dataset.unset : `${Number(value.toFixed(3))} (default)`;
  }
}
