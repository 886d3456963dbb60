// The bytes of an upload: a version, the policy's hash, and a payload of fixed length.

import { SpecprivError } from "./errors.js";
import { randomise } from "./randomiser.js";

const VERSION = 1;
export const HEADER_BYTES = 9;

/**
 * A manifest's `upload`.
 * @typedef {object} Layout
 * @property {string} policy_hash In hexadecimal.
 * @property {number} length How many values there are.
 * @property {number[] | null} radices Value i is below radices[i]. Without them each is a float32.
 * @property {number | null} epsilon
 */

/**
 * How many different payloads there can be.
 * @param {Layout} layout
 */
export function countOf({ length, radices }) {
  return radices ? radices.reduce((all, x) => all * BigInt(x), 1n) : 2n ** BigInt(32 * length);
}

/**
 * The most bits that one payload can carry.
 * @param {Layout} layout
 */
export function bitsOf(layout) {
  const highest = countOf(layout) - 1n;
  return highest ? highest.toString(2).length : 0;
}

/**
 * One photo's upload. With an epsilon it is randomised.
 * @param {Layout} layout
 * @param {number[]} values
 * @param {import("./randomiser.js").Draw} [draw] Only tests pass one.
 */
export function pack(layout, values, draw) {
  const { radices, epsilon } = layout;
  const fits = (/** @type {number} */ value, /** @type {number} */ at) =>
    radices
      ? Number.isInteger(value) && value >= 0 && value < radices[at]
      : Number.isFinite(Math.fround(value));
  if (values.length !== layout.length || !values.every(fits)) {
    throw new SpecprivError("graph", "The encoder proposed values that this service may not send.");
  }
  const upload = new Uint8Array(HEADER_BYTES + Math.ceil(bitsOf(layout) / 8));
  upload.set([VERSION, ...(layout.policy_hash.match(/../g) ?? []).map((x) => parseInt(x, 16))]);
  if (!radices) {
    const payload = new DataView(upload.buffer, HEADER_BYTES);
    values.forEach((value, at) => payload.setFloat32(4 * at, value, true));
    return upload;
  }
  let index = values.reduceRight((sum, x, at) => sum * BigInt(radices[at]) + BigInt(x), 0n);
  if (epsilon !== null) index = randomise(index, countOf(layout), epsilon, draw);
  for (let at = HEADER_BYTES; at < upload.length; at++, index >>= 8n) {
    upload[at] = Number(index & 255n);
  }
  return upload;
}

/**
 * The values in an upload that `pack` made.
 * @param {Layout} layout
 * @param {Uint8Array} upload
 */
export function unpack({ length, radices }, upload) {
  const payload = upload.slice(HEADER_BYTES);
  if (!radices) {
    return Array.from({ length }, (_, at) => new DataView(payload.buffer).getFloat32(4 * at, true));
  }
  let index = payload.reduceRight((sum, x) => (sum << 8n) | BigInt(x), 0n);
  return radices.map((radix) => {
    const digit = Number(index % BigInt(radix));
    index /= BigInt(radix);
    return digit;
  });
}

/** @param {Uint8Array} bytes */
export function toHex(bytes) {
  return Array.from(bytes, (x) => x.toString(16).padStart(2, "0")).join("");
}
