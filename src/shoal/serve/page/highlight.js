// Syntax highlighting. It makes text nodes and spans, and never parses HTML.

import { create } from "./dom.js";
import bash from "./vendor/speed-highlight/languages/bash.js";
import c from "./vendor/speed-highlight/languages/c.js";
import css from "./vendor/speed-highlight/languages/css.js";
import diff from "./vendor/speed-highlight/languages/diff.js";
import go from "./vendor/speed-highlight/languages/go.js";
import html from "./vendor/speed-highlight/languages/html.js";
import java from "./vendor/speed-highlight/languages/java.js";
import js from "./vendor/speed-highlight/languages/js.js";
import json from "./vendor/speed-highlight/languages/json.js";
import py from "./vendor/speed-highlight/languages/py.js";
import rs from "./vendor/speed-highlight/languages/rs.js";
import sql from "./vendor/speed-highlight/languages/sql.js";
import toml from "./vendor/speed-highlight/languages/toml.js";
import ts from "./vendor/speed-highlight/languages/ts.js";
import yaml from "./vendor/speed-highlight/languages/yaml.js";
import { tokenizeWith } from "./vendor/speed-highlight/tokenize.js";

// Some of the grammars' patterns take quadratic time, so code is plain past this length, or from a very long line on.
const MAX_LENGTH = 20_000;
const LONG_LINE_OR_END = /^.{500}|$(?![^])/m;

const languages = {
  __proto__: null,
  bash, c, css, diff, go, html, java, js, json, py, rs, sql, toml, ts, yaml,
  "c++": c, cpp: c, cuda: c, javascript: js, jsx: js, python: py, rust: rs, sh: bash, shell: bash,
  svg: html, tsx: ts, typescript: ts, xml: html, yml: yaml, zsh: bash,
};

/** Appends `code` to an element, coloured if its language is known. */
export function appendCode(element, code, language) {
  const appendToken = (text, type) =>
    text && element.append(type ? create("span", { className: `token-${type}`, textContent: text }) : text);
  const end = code.slice(0, MAX_LENGTH).search(LONG_LINE_OR_END);
  tokenizeWith(code.slice(0, end), languages[language.toLowerCase()] ?? [], appendToken, { languages });
  appendToken(code.slice(end));
}
