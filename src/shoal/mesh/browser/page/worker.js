// The web worker that holds WebAssembly modules with their memory, and runs them. wasm_host.py is the other end.

import { cachePut, cacheGet } from "./weight_cache.js";

const PAGE_BYTES = 65536;
const instances = new Map();
let weights;

const pages = (bytes) => Math.ceil(bytes / PAGE_BYTES);
const bytesOf = (id, address, size) => new Uint8Array(instances.get(id).memory.buffer, address, size);

function reportProgress(source, bytes) {
  weights[source] += bytes.length;
  postMessage({ weights });
}

/** The handlers of requests. Each takes a message's header and payload, and returns the reply's header and payload. */
const REQUESTS = {
  async open({ id, name, memory: size, stack, total }, module) {
    const memory = new WebAssembly.Memory({ initial: pages(size) });
    const env = {
      __linear_memory: memory,
      __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, stack),
    };
    const { instance } = await WebAssembly.instantiate(module, { env });
    instances.set(id, { memory, run: instance.exports.run });
    weights = { name, total, downloaded: 0, cached: 0 };
    postMessage({ weights });
    return [{}];
  },

  async load_cached({ id, address, digest }) {
    const bytes = await cacheGet(digest);
    if (bytes) {
      bytesOf(id, address).set(bytes);
      reportProgress("cached", bytes);
    }
    return [{ found: Boolean(bytes) }];
  },

  ping: () => [{}],

  read: ({ id, address, size }) => [{}, bytesOf(id, address, size)],

  run({ id, address, size, memory: needed }, bytes) {
    const { memory, run } = instances.get(id), started = performance.now();
    const missingPages = pages(needed) - pages(memory.buffer.byteLength);
    if (missingPages > 0) memory.grow(missingPages);
    bytesOf(id, address).set(bytes);
    run(BigInt(address));
    const results = bytesOf(id, address + bytes.length, size).slice();
    return [{ seconds: (performance.now() - started) / 1000 }, results];
  },
};

/** The handlers of commands, which take a message's header and payload, and send no reply. */
const COMMANDS = {
  write: ({ id, address }, bytes) => bytesOf(id, address).set(bytes),

  async write_weight({ id, address, digest }, bytes) {
    bytesOf(id, address).set(bytes);
    reportProgress("downloaded", bytes);
    if (digest) await cachePut(digest, bytes);
  },

  close: ({ id }) => instances.delete(id),
};

function reply(header, bytes = new Uint8Array()) {
  const text = new TextEncoder().encode(JSON.stringify(header));
  const message = new Uint8Array(4 + text.length + bytes.length);
  new DataView(message.buffer).setUint32(0, text.length, true);
  message.set(text, 4);
  message.set(bytes, 4 + text.length);
  postMessage({ message, seconds: header.seconds }, [message.buffer]);
}

async function handle(message) {
  const end = 4 + new DataView(message.buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(message.subarray(4, end))), bytes = message.subarray(end);
  if (header.method in COMMANDS) return COMMANDS[header.method](header, bytes);
  try {
    reply(...(await REQUESTS[header.method](header, bytes)));
  } catch (error) {
    reply({ error: String(error).slice(0, 300) });
  }
}

// Messages are handled strictly in order, although some handlers are asynchronous.
let queue = Promise.resolve();
onmessage = ({ data }) => {
  queue = queue.then(() => handle(data)).catch((error) => postMessage({ failure: String(error) }));
};
