// Fetches files, checks them, and keeps the large ones for the next visit.

import { SpecprivError } from "./errors.js";
import { toHex } from "./wire.js";

const MAX_JSON_BYTES = 1_000_000;

/** @typedef {import("./manifest.js").FileFacts & {url: URL}} Wanted */
/** @typedef {(loaded: number, total: number) => void} Progress In bytes. */

/**
 * A small file that says what else to fetch. It is never taken from a cache unchecked.
 * @param {URL} url
 */
export async function fetchJson(url) {
  const content = await fetchBytes(url, "no-cache", MAX_JSON_BYTES);
  try {
    return JSON.parse(new TextDecoder().decode(content));
  } catch (error) {
    throw new SpecprivError("damaged", `The service's ${nameOf(url)} is damaged.`, error);
  }
}

/**
 * The files' contents, in order. The cache named `shelf` is left holding these and no others.
 * @param {Wanted[]} files
 * @param {string} shelf
 * @param {Progress} onProgress
 */
export async function fetchAll(files, shelf, onProgress) {
  // Without storage, as in some private windows, the files are only fetched again.
  const cache = await caches.open(shelf).catch(() => null);
  const keys = files.map(({ url, sha256 }) => `${url}?${sha256}`);
  const loaded = files.map(() => 0);
  const total = files.reduce((sum, x) => sum + x.bytes, 0);
  const contents = await Promise.all(
    files.map(async ({ url, sha256, bytes }, at) => {
      const report = (/** @type {number} */ count) => {
        loaded[at] = count;
        onProgress(
          loaded.reduce((sum, x) => sum + x, 0),
          total,
        );
      };
      const kept = await cache
        ?.match(keys[at])
        .then((x) => x?.arrayBuffer())
        .catch(() => null);
      if (kept && (await checksum(kept)) === sha256) {
        report(bytes);
        return new Uint8Array(kept);
      }
      const content = await fetchBytes(url, "no-store", bytes, report);
      if ((await checksum(content)) !== sha256) {
        throw new SpecprivError("damaged", `${nameOf(url)} arrived damaged. Reload the page.`);
      }
      await cache?.put(keys[at], new Response(content)).catch(() => null);
      return content;
    }),
  );
  for (const request of (await cache?.keys()) ?? []) {
    if (!keys.includes(request.url)) await cache?.delete(request);
  }
  return contents;
}

/**
 * A stream's first `most` bytes. They go straight into one buffer, so that a phone holds no copy.
 * @param {ReadableStream<Uint8Array> | null} stream
 * @param {number} most
 * @param {(count: number) => void} [report]
 */
export async function readStream(stream, most, report) {
  const [reader, content] = [stream?.getReader(), new Uint8Array(most)];
  let count = 0;
  while (reader && count <= most) {
    const { value } = await reader.read();
    if (!value) break;
    content.set(value.subarray(0, most - count), count);
    count += value.length;
    report?.(Math.min(count, most));
  }
  await reader?.cancel();
  return content.subarray(0, count);
}

/**
 * A SHA-256 in hexadecimal.
 * @param {BufferSource} content
 */
export async function checksum(content) {
  return toHex(new Uint8Array(await crypto.subtle.digest("SHA-256", content)));
}

/**
 * @param {URL} url
 * @param {RequestCache} cache
 * @param {number} most
 * @param {(count: number) => void} [report]
 */
async function fetchBytes(url, cache, most, report) {
  try {
    const response = await fetch(url, { cache });
    if (!response.ok) throw new Error(`Status ${response.status}`);
    return await readStream(response.body, most, report);
  } catch (error) {
    const message = `${nameOf(url)} could not be downloaded. Check your connection, and reload the page.`;
    throw new SpecprivError("download", message, error);
  }
}

/** @param {URL} url */
function nameOf(url) {
  return url.pathname.split("/").at(-1);
}
