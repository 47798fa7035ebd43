// The device: it holds modules and their memory, and runs them. tab.py is the other end.

import { keep, recall } from "./weight_cache.js";

const PAGE = 65536;
const instances = new Map();
let weights;

const pages = (bytes) => Math.ceil(bytes / PAGE);
const bytesOf = (id, at, size) => new Uint8Array(instances.get(id).memory.buffer, at, size);

function count(source, bytes) {
  weights[source] += bytes.length;
  postMessage({ weights });
}

/** Each takes a record and its bytes. Those that answer return the same. */
const QUESTIONS = {
  async open({ id, name, memory: size, stack, weights: total }, module) {
    const memory = new WebAssembly.Memory({ initial: pages(size) });
    const env = {
      __linear_memory: memory,
      __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, stack),
    };
    const { instance } = await WebAssembly.instantiate(module, { env });
    instances.set(id, { memory, run: instance.exports.run });
    weights = { name, total, downloaded: 0, recalled: 0 };
    postMessage({ weights });
    return [{}];
  },

  async recall({ id, at, digest }) {
    const bytes = await recall(digest);
    if (bytes) {
      bytesOf(id, at).set(bytes);
      count("recalled", bytes);
    }
    return [{ found: Boolean(bytes) }];
  },

  ping: () => [{}],

  read: ({ id, at, size }) => [{}, bytesOf(id, at, size)],

  run({ id, at, size, memory: wanted }, bytes) {
    const { memory, run } = instances.get(id), started = performance.now();
    const lacking = pages(wanted) - pages(memory.buffer.byteLength);
    if (lacking > 0) memory.grow(lacking);
    bytesOf(id, at).set(bytes);
    run(BigInt(at));
    const results = bytesOf(id, at + bytes.length, size).slice();
    return [{ seconds: (performance.now() - started) / 1000 }, results];
  },
};

const COMMANDS = {
  write: ({ id, at }, bytes) => bytesOf(id, at).set(bytes),

  async weight({ id, at, digest }, bytes) {
    bytesOf(id, at).set(bytes);
    count("downloaded", bytes);
    if (digest) await keep(digest, bytes);
  },

  close: ({ id }) => instances.delete(id),
};

function reply(record, bytes = new Uint8Array()) {
  const text = new TextEncoder().encode(JSON.stringify(record));
  const message = new Uint8Array(4 + text.length + bytes.length);
  new DataView(message.buffer).setUint32(0, text.length, true);
  message.set(text, 4);
  message.set(bytes, 4 + text.length);
  postMessage({ message, seconds: record.seconds }, [message.buffer]);
}

async function handle(message) {
  const end = 4 + new DataView(message.buffer).getUint32(0, true);
  const record = JSON.parse(new TextDecoder().decode(message.subarray(4, end))), bytes = message.subarray(end);
  if (record.verb in COMMANDS) return COMMANDS[record.verb](record, bytes);
  try {
    reply(...(await QUESTIONS[record.verb](record, bytes)));
  } catch (error) {
    reply({ error: String(error).slice(0, 300) });
  }
}

let turn = Promise.resolve();
onmessage = ({ data }) => {
  turn = turn.then(() => handle(data)).catch((error) => postMessage({ failure: String(error) }));
};
