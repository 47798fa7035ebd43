// Renders a model's Markdown as it streams in.
//
// The text is not trusted. The parser escapes raw HTML, turns images into links and links only to web and mail
// addresses. Its output then goes through a sanitiser, which lets through only the tags that Markdown needs.

import { $, copy, create, fromTemplate } from "./dom.js";
import { appendCode } from "./highlight.js";
import "./vendor/dompurify/purify.min.js";
import "./vendor/markdown-it/markdown-it.umd.min.js";

const { DOMPurify, markdownit } = globalThis;

const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const TAGS = "a blockquote code em h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul";
const SANITIZER_OPTIONS = {
  ALLOWED_TAGS: TAGS.split(" "),
  ALLOWED_ATTR: ["align", "href", "start", "title"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: SAFE_LINK,
  RETURN_DOM_FRAGMENT: true,
};
/** More text can change only the last two blocks: a final "2" becomes "2." and joins the list above it. */
const OPEN_BLOCKS = 2;

// Without link references, a block renders the same whatever comes after it. Without the rule for newlines, a
// paragraph keeps its line breaks and indentation, which matters when a model writes code with no fence.
const parser = markdownit({ html: false, linkify: true }).disable(["reference", "newline"]);
const { escapeHtml } = parser.utils;
parser.validateLink = (url) => SAFE_LINK.test(url);
parser.linkify.set({ fuzzyLink: false }); // Or a file's name, such as setup.py, would be a link.
Object.assign(parser.renderer.rules, {
  image: rule((token) => {
    const url = token.attrGet("src");
    return `<a href="${escapeHtml(url)}">${escapeHtml(token.content || url)}</a>`;
  }),
  paragraph_open: () => "<p>", // also in tight lists, since it is a paragraph's style that shows the line breaks
  paragraph_close: () => "</p>",
  hardbreak: () => "\n",
  fence: rule(codeHtml),
  code_block: rule(codeHtml),
  th_open: rule(cellHtml),
  td_open: rule(cellHtml),
});

function rule(toHtml) {
  return (tokens, index) => toHtml(tokens[index]);
}

function codeHtml({ info, content }) {
  const [language] = info.trim().split(/\s/);
  return `<pre data-language="${escapeHtml(language)}"><code>${escapeHtml(content.replace(/\n$/, ""))}</code></pre>`;
}

/** The parser aligns a cell with a style attribute, which the Content-Security-Policy forbids. */
function cellHtml(token) {
  const side = token.attrGet("style")?.replace("text-align:", "");
  return side ? `<${token.tag} align="${side}">` : `<${token.tag}>`;
}

/** Shows a growing text in an element. An update costs as much as the last blocks do, not the whole text. */
export class MarkdownView {
  #element;
  #closedBlocks = 0;
  #closedLength = 0;
  #length = 0;

  constructor(element) {
    this.#element = element;
    element.addEventListener("click", ({ target }) => {
      const button = target.closest(".code button");
      if (button) copy($("code", button.closest(".code")).textContent, button);
    });
  }

  /** `text` must begin with the text of the previous call. */
  update(text) {
    if (text.length === this.#length) return;
    this.#length = text.length;
    const open = text.slice(this.#closedLength);
    const tokens = parser.parse(open, {});
    patchChildren(this.#element, [...render(tokens).children], this.#closedBlocks);

    const startLines = tokens.filter((token) => token.level === 0 && token.nesting >= 0).map((token) => token.map[0]);
    const closing = startLines.length - OPEN_BLOCKS;
    if (closing <= 0) return;
    this.#closedBlocks += closing;
    this.#closedLength += open.match(/[^\r\n]*(\r\n?|\n)/gy).slice(0, startLines[closing]).join("").length;
  }
}

function render(tokens) {
  const fragment = DOMPurify.sanitize(parser.renderer.render(tokens, parser.options, {}), SANITIZER_OPTIONS);
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const table of fragment.querySelectorAll("table")) {
    const frame = create("div", { className: "table" });
    table.replaceWith(frame);
    frame.append(table);
  }
  for (const pre of fragment.querySelectorAll("pre")) {
    const figure = fromTemplate("code");
    const { language = "" } = pre.dataset;
    $("figcaption span", figure).textContent = language || "text";
    appendCode($("code", figure), pre.textContent, language);
    pre.replaceWith(figure);
  }
  return fragment;
}

/** Makes the children of `parent`, from index `start` on, equal to `wanted`. It keeps the nodes that it can, so that
 * a selection, the focus and a code block's scroll position survive, and little is laid out again. */
function patchChildren(parent, wanted, start = 0) {
  const existing = [...parent.childNodes].slice(start);
  wanted.forEach((node, index) => (existing[index] ? patch(existing[index], node) : parent.append(node)));
  for (const extra of existing.slice(wanted.length)) extra.remove();
}

function patch(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node instanceof Text && wanted instanceof Text && wanted.data.startsWith(node.data)) {
    node.appendData(wanted.data.slice(node.length));
  } else if (node.cloneNode().isEqualNode(wanted.cloneNode())) {
    patchChildren(node, [...wanted.childNodes]);
  } else {
    node.replaceWith(wanted);
  }
}
