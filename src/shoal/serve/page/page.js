// The page's entry point: the header, and the choice of a view by the address.

import { fetchModel, server } from "./api.js";
import { openChat, setUpChat } from "./chat.js";
import { $, notify } from "./dom.js";
import { answerWithStoredKey, takeKeyFromAddress } from "./key.js";
import { openMesh, setUpMesh } from "./mesh.js";
import { setUpSettings } from "./settings.js";

/** The address `#NAME=VALUE` shows the `.view` whose id is NAME, and calls its function here with VALUE. */
const VIEWS = { chat: openChat, mesh: openMesh };

function route() {
  const address = new URLSearchParams(location.hash.slice(1));
  const name = Object.keys(VIEWS).find((each) => address.has(each)) ?? "chat";
  for (const view of document.querySelectorAll(".view")) view.hidden = view.id !== name;
  $("#open-mesh").ariaCurrent = name === "mesh" ? "page" : null;
  VIEWS[name](address.get(name));
}

function showModel({ detail: model }) {
  $("#model").dataset.state = model ? "ready" : "failed";
  $("#model").textContent = model ? model.id.split("/").findLast(Boolean).replace(/\.gguf$/, "") : "Not connected";
  $("#model").title = model?.id ?? "";
}

function connect() {
  fetchModel().catch((error) => notify(error.message));
}

addEventListener("hashchange", () => {
  if (takeKeyFromAddress()) {
    answerWithStoredKey();
    connect();
  }
  route();
});
$("#sidebar").addEventListener("click", ({ target }) => target.closest("a") && $("#sidebar").hidePopover());
server.addEventListener("model", showModel);

takeKeyFromAddress();
setUpSettings();
setUpChat();
setUpMesh();
route();
connect();
