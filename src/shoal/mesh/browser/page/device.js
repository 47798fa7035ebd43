// Feature detection, and the name, platform and memory budget that this browser reports to the coordinator.

const MIB = 2 ** 20, GIB = 2 ** 30;
const BROWSERS = { Edge: /Edg/, Firefox: /Firefox|FxiOS/, Chrome: /Chrome|CriOS/, Safari: /Safari/ };
const SYSTEMS = { iPhone: /iPhone/, iPad: /iPad/, Android: /Android/, macOS: /Mac/, Windows: /Windows/, Linux: /Linux/ };
// A minimal WebAssembly module with one SIMD instruction, which validates only where SIMD is supported.
const SIMD_PROBE = [0, 97, 115, 109, 1, 0, 0, 0, 1, 5, 1, 96, 0, 1, 123, 3, 2, 1, 0, 10, 8, 1, 6, 0, 65, 0, 253, 15, 11];

const matchUserAgent = (table) => Object.keys(table).find((name) => table[name].test(navigator.userAgent));

export const hasSimd = () => globalThis.WebAssembly?.validate(Uint8Array.from(SIMD_PROBE));

/** Estimates the tab's memory budget. The estimate errs low, as no browser reports the limit at which it kills a tab. */
function estimateMemory() {
  if (navigator.deviceMemory) return (navigator.deviceMemory * GIB) / 2;
  return navigator.maxTouchPoints > 1 ? GIB : 2 * GIB;
}

export function describeDevice() {
  const query = new URLSearchParams(location.search), memory = Number(query.get("memory")) * MIB;
  const platform = `${matchUserAgent(BROWSERS) ?? "A browser"} on ${matchUserAgent(SYSTEMS) ?? "some system"}`;
  return {
    name: query.get("name")?.slice(0, 200) || platform,
    platform,
    memory: Math.floor(Math.min(memory > 0 ? memory : estimateMemory(), 4 * GIB)),
  };
}
