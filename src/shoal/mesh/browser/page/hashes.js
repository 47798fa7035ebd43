// SHA-256 and HMAC. Browsers offer Web Crypto only to pages on HTTPS or localhost, so there is a fallback here.

const PRIMES = [];
for (let n = 2; PRIMES.length < 64; n++) if (PRIMES.every((prime) => n % prime)) PRIMES.push(n);
const fractions = (primes, root) => Int32Array.from(primes, (prime) => (root(prime) % 1) * 2 ** 32);
const INITIAL_STATE = fractions(PRIMES.slice(0, 8), Math.sqrt);
const ROUND_CONSTANTS = fractions(PRIMES, Math.cbrt);

const rotr = (x, bits) => (x >>> bits) | (x << (32 - bits));

function compress(state, bytes) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const w = new Int32Array(64);
  for (let block = 0; block < bytes.length; block += 64) {
    for (let i = 0; i < 16; i++) w[i] = view.getInt32(block + 4 * i);
    for (let i = 16; i < 64; i++) {
      const x = w[i - 15], y = w[i - 2];
      w[i] = w[i - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ (x >>> 3)) + w[i - 7] + (rotr(y, 17) ^ rotr(y, 19) ^ (y >>> 10));
    }
    let a = state[0], b = state[1], c = state[2], d = state[3], e = state[4], f = state[5], g = state[6], h = state[7];
    for (let i = 0; i < 64; i++) {
      const t1 = (h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + ROUND_CONSTANTS[i] + w[i]) | 0;
      const t2 = ((rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c))) | 0;
      h = g; g = f; f = e; e = (d + t1) | 0; d = c; c = b; b = a; a = (t1 + t2) | 0;
    }
    state[0] += a; state[1] += b; state[2] += c; state[3] += d;
    state[4] += e; state[5] += f; state[6] += g; state[7] += h;
  }
}

/** Returns the SHA-256 of `bytes`. The fallback writes a 32-bit length, so it needs fewer than 2**29 bytes. */
export async function sha256(bytes) {
  if (globalThis.crypto?.subtle) return new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  const state = INITIAL_STATE.slice(), rest = bytes.length % 64, tail = new Uint8Array(rest < 56 ? 64 : 128);
  tail.set(bytes.subarray(bytes.length - rest));
  tail[rest] = 0x80;
  new DataView(tail.buffer).setUint32(tail.length - 4, 8 * bytes.length);
  compress(state, bytes.subarray(0, bytes.length - rest));
  compress(state, tail);
  return Uint8Array.from({ length: 32 }, (_, i) => state[i >> 2] >>> (24 - 8 * (i & 3)));
}

export async function hmac(secret, text) {
  const encoder = new TextEncoder(), secretBytes = encoder.encode(secret), key = new Uint8Array(64);
  key.set(secretBytes.length > 64 ? await sha256(secretBytes) : secretBytes);
  const keyed = (pad, bytes) => sha256(Uint8Array.of(...key.map((byte) => byte ^ pad), ...bytes));
  return keyed(0x5c, await keyed(0x36, encoder.encode(text)));
}

export const hex = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
