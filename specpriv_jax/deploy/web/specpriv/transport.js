// Posts an upload, and checks the answer. Redirects are not followed: they could take the token.

import { readStream } from "./downloads.js";
import { SpecprivError } from "./errors.js";
import { isList } from "./manifest.js";

const BUSY = [429, 502, 503, 504];
const LOOPBACK = /^(localhost|127(\.\d+){3}|\[::1\])$/;
const MAX_ANSWER_BYTES = 1_000_000;
const [TIMEOUT, FIRST_PAUSE, MAX_PAUSE, RETRIES] = [10, 0.2, 10, 2]; // all but the last in seconds

/** @typedef {{label: string, score: number}} Ranked */
/** @typedef {{label: string, scores: number[], top: Ranked[]}} Answer `top` has every class, the best first. */

/**
 * Where uploads for `server` go. Plain HTTP is refused unless it stays on this device.
 * @param {URL} server
 */
export function routeOf(server) {
  if (server.protocol !== "https:" && !LOOPBACK.test(server.hostname)) {
    throw new SpecprivError(
      "usage",
      `${server.origin} is not HTTPS, so others could read what is sent.`,
    );
  }
  return new URL(`${server.origin}${server.pathname.replace(/\/*$/, "")}/v1/predict`);
}

/**
 * Each task's answer, in order. A retry sends the same bytes.
 * @param {URL} route
 * @param {Uint8Array<ArrayBuffer>} upload
 * @param {import("./manifest.js").Task[]} tasks
 * @param {string} token Empty for none.
 * @returns {Promise<Answer[]>}
 */
export async function post(route, upload, tasks, token) {
  if (!/^[ -~]*$/.test(token)) throw refusal({ status: 401 });
  for (let attempt = 0; ; attempt++) {
    const reply = await exchange(route, upload, token);
    if (reply.status === 200) {
      return tasks.map((x) =>
        checked(tasks.length > 1 ? reply.body?.answers?.[x.name] : reply.body, x),
      );
    }
    const pause = Math.max(reply.pause ?? 0, FIRST_PAUSE * (2 ** (attempt + 1) - 1));
    const mayPass = !reply.status || BUSY.includes(reply.status);
    if (!mayPass || attempt === RETRIES || pause > MAX_PAUSE) throw refusal(reply);
    await new Promise((resolve) => setTimeout(resolve, 1000 * pause));
  }
}

/** @typedef {{status: number, body?: any, pause?: number}} Reply Its status is 0 if none came. */

/**
 * @param {URL} route
 * @param {Uint8Array<ArrayBuffer>} body
 * @param {string} token
 * @returns {Promise<Reply>}
 */
async function exchange(route, body, token) {
  const headers = new Headers({ "Content-Type": "application/octet-stream" });
  if (token) headers.set("Authorization", `Bearer ${token}`);
  let response, content;
  try {
    response = await fetch(route, {
      method: "POST",
      body,
      headers,
      redirect: "error",
      referrerPolicy: "no-referrer",
      signal: AbortSignal.timeout(1000 * TIMEOUT),
    });
    content = await readStream(response.body, MAX_ANSWER_BYTES);
  } catch {
    return { status: 0 };
  }
  const asked = response.headers.get("Retry-After") ?? ""; // seconds, or a date
  const pause = Number(asked) || (Date.parse(asked) - Date.now()) / 1000 || 0;
  const parsed = await new Response(content).json().catch(() => null);
  return { status: response.status, body: parsed, pause };
}

/**
 * In our own words: a server's could pose as the page's.
 * @param {Reply} reply
 */
function refusal({ status, body }) {
  if (!status) {
    return new SpecprivError(
      "unreachable",
      "The service cannot be reached. Check your connection, or try again later.",
    );
  }
  if (status === 401) return new SpecprivError("token", "The service needs a valid access token.");
  if (body?.outdated === true) {
    return new SpecprivError(
      "outdated",
      "This page is out of date: the service has changed. Reload the page.",
    );
  }
  const state = BUSY.includes(status) ? "is busy or down" : "could not answer";
  return new SpecprivError("refused", `The service ${state} (status ${status}). Try again later.`);
}

/**
 * @param {any} found
 * @param {import("./manifest.js").Task} task
 * @returns {Answer}
 */
function checked(found, { classes }) {
  const { label, scores } = found ?? {};
  if (
    !classes.includes(label) ||
    !isList(scores, Number.isFinite) ||
    scores.length !== classes.length
  ) {
    throw new SpecprivError("refused", "The service did not give one of its possible answers.");
  }
  const top = classes.map((name, at) => ({ label: name, score: scores[at] }));
  return { label, scores, top: top.sort((a, b) => b.score - a.score) };
}
