// The mesh view's list of nodes. Names and reasons come from other machines, so they are only ever set as text.

import { $, create, formatNumber, fromTemplate, write } from "./dom.js";

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const NONE = "–";

export function showNodes({ nodes, instances, layers: layerCount }) {
  const rows = resize($("#nodes"), nodes.length, () => fromTemplate("node"));
  nodes.forEach((node, index) => showNode(rows[index], node, instances, layerCount));
}

/** Adds or removes children until there are `count`, and returns them. */
function resize(parent, count, newChild) {
  while (parent.children.length > count) parent.lastElementChild.remove();
  while (parent.children.length < count) parent.append(newChild());
  return parent.children;
}

function showNode(row, node, instances, layerCount) {
  const threads = node.threads && `${node.threads} ${node.threads === 1 ? "thread" : "threads"}`;
  const texts = {
    name: node.name,
    device: [node.device === "wasm" ? "browser" : node.device, threads].filter(Boolean).join(", "),
    state: node.state,
    detail: node.detail,
    layers: describeLayers(node, instances) || NONE,
    memory: node.memory_bytes ? `${formatBytes(node.used_bytes)} of ${formatBytes(node.memory_bytes)}` : NONE,
    speed: node.gflops ? `${rounded(node.gflops)} GFLOP/s, ${rounded(node.gigabytes_per_second)} GB/s` : NONE,
    link: describeLink(node),
  };
  for (const [name, text] of Object.entries(texts)) write($(`.${name}`, row), text);
  row.dataset.state = node.state;
  showLayers($(".bars", row), node.layers, layerCount);
}

/** Draws a bar over the model's layers for each range, such as "layers 0-11", that a node holds. */
function showLayers(parent, ranges, layerCount) {
  const bars = resize(parent, Math.max(ranges.length, 1), () => create("div"));
  [...bars].forEach((bar, index) => {
    const [first = 0, last = first] = ranges[index]?.match(/\d+/g)?.map(Number) ?? [0, -1];
    bar.style.cssText = `--first: ${first}; --end: ${last + 1}; --count: ${Number(layerCount)}`;
  });
}

/** A node has one range of layers for each instance that it is part of, in their order. */
function describeLayers({ rank, layers }, instances) {
  const strategies = instances.filter(({ ranks }) => ranks.includes(rank)).map(({ strategy }) => strategy);
  const ranges = layers.map((text) => text.replace(/^layers? /, "").replace("-", "–"));
  return ranges.map((range, index) => (strategies[index] === "tensor" ? `a slice of ${range}` : range)).join(" and ");
}

function describeLink({ rank, link }) {
  if (!link) return rank ? NONE : "This server";
  const { latency_seconds: seconds, gigabytes_per_second: speed } = link;
  return `${rounded(seconds * 1000)} ms, ${speed < 1 ? `${rounded(speed * 1000)} MB/s` : `${rounded(speed)} GB/s`}`;
}

const rounded = (number) => formatNumber(number, number < 1 ? 2 : number < 10 ? 1 : 0);

function formatBytes(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), BYTE_UNITS.length - 1);
  return `${rounded(bytes / 1024 ** power)} ${BYTE_UNITS[power]}`;
}
