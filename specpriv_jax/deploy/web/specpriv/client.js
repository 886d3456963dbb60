// The client for browsers: from a photo to an upload, and from an upload to the server's answer.
// Once it is open, its only request is the one that `predict` makes.

import { checksum, fetchAll, fetchJson } from "./downloads.js";
import { SpecprivError } from "./errors.js";
import { Graphs } from "./graphs.js";
import { Ledger } from "./ledger.js";
import { ENCODER, POLICY, parseManifest } from "./manifest.js";
import { Meanings } from "./meanings.js";
import { readPhoto } from "./photos.js";
import { post, routeOf } from "./transport.js";
import { bitsOf, pack, unpack } from "./wire.js";

export { SpecprivError };
const RUNTIME = new URL("runtime/", import.meta.url); // code, so it never comes from `folder`
const UNFAMILIAR = "It is unlike the photos that this service was made for, so nothing is sent.";

/**
 * @typedef {object} Options
 * @property {string | URL} [server] Where uploads go. By default, the folder's own address.
 * @property {number} [maxBits] Refuse a release whose uploads can carry more.
 * @property {number} [maxEpsilon] Refuse one with a larger epsilon. One without counts as Infinity.
 * @property {number} [totalBits] The most that all uploads of one photo may carry together.
 * @property {number} [totalEpsilon] The most that their epsilons may add up to. Without it, a photo
 *   may spend only this release's epsilon at one server.
 * @property {import("./downloads.js").Progress} [onProgress] Called as the files arrive.
 */

/**
 * A photo as `encode` gives it.
 * @typedef {object} Photo
 * @property {number} width
 * @property {number} height
 * @property {ImageBitmap} preview A small copy, to show.
 * @property {number[] | null} values Before any randomising. An unfamiliar photo has none.
 * @property {string[]} names What the ledger knows it by.
 */

/**
 * @typedef {object} Explanation
 * @property {Uint8Array<ArrayBuffer> | null} upload Null for an unfamiliar photo.
 * @property {number[]} values As the server would read them.
 * @property {string} meaning
 * @property {import("./meanings.js").ExplainedConcept[]} concepts
 */

/** @typedef {import("./transport.js").Answer} Answer */
/** @typedef {Answer | {answers: Record<string, Answer>} | {label: null, unknown: true}} Prediction */

export class Client {
  #manifest;
  #graphs;
  #meanings;
  #route;
  /** @type {Ledger | null} */
  #ledger = null;

  /**
   * Opens an exported `web/` folder, and refuses it if its uploads exceed the caps.
   * @param {string | URL} folder Its address.
   * @param {Options} [options]
   */
  static async open(folder, options = {}) {
    if (!isSecureContext) {
      throw new SpecprivError(
        "browser",
        "This page needs HTTPS, or others could read what is sent.",
      );
    }
    const base = new URL(folder, location.href);
    base.pathname = base.pathname.replace(/\/*$/, "/");
    const route = routeOf(new URL(options.server ?? base, location.href));
    const [fields, runtimeFacts] = await Promise.all(
      [new URL("manifest.json", base), new URL("ort.json", RUNTIME)].map(fetchJson),
    );
    const manifest = parseManifest(fields);
    requireWithinCaps(manifest.upload, options);

    const names = Object.keys(manifest.files);
    const wanted = names.map((name) => ({ ...manifest.files[name], url: new URL(name, base) }));
    const [runtime, ...contents] = await fetchAll(
      [{ ...runtimeFacts, url: new URL("ort.gzip", RUNTIME) }, ...wanted],
      `specpriv ${base.origin}${base.pathname}`,
      options.onProgress ?? (() => {}),
    );
    const files = new Map(names.map((name, at) => [name, contents[at]]));
    const meanings = new Meanings(manifest, files);
    const graphs = Object.fromEntries([...files].filter(([name]) => name.endsWith(".onnx")));
    const client = new Client(
      manifest,
      await Graphs.open(runtime, graphs),
      meanings,
      route,
      options,
    );
    // The first run is slow, so it is a blank picture's, while the person chooses a photo.
    const { size, channels } = manifest.preprocessing;
    client.#values(new Uint8Array(size * size * channels)).catch(() => null);
    return client;
  }

  /**
   * Use `Client.open`.
   * @param {import("./manifest.js").Manifest} manifest
   * @param {Graphs} graphs
   * @param {Meanings} meanings
   * @param {URL} route
   * @param {Options} options
   */
  constructor(manifest, graphs, meanings, route, { totalBits, totalEpsilon }) {
    this.#manifest = manifest;
    this.#graphs = graphs;
    this.#meanings = meanings;
    this.#route = route;
    /** @readonly */
    this.tasks = manifest.tasks;
    /** @readonly The most that one upload can carry. */
    this.bits = bitsOf(manifest.upload);
    /** @readonly Infinity if uploads are not randomised. */
    this.epsilon = manifest.upload.epsilon ?? Infinity;
    if (this.epsilon < Infinity || totalBits !== undefined || totalEpsilon !== undefined) {
      this.#ledger = new Ledger({
        bits: totalBits ?? Infinity,
        epsilon: totalEpsilon ?? Infinity,
        epsilonAtOneServer: totalEpsilon ?? this.epsilon,
      });
    }
  }

  /**
   * Reads a photo and runs the encoder on it.
   * @param {Blob} file
   * @returns {Promise<Photo>}
   */
  async encode(file) {
    const { pixels, ...seen } = await readPhoto(file, this.#manifest.preprocessing);
    const values = await this.#values(new Uint8Array(pixels.buffer));
    // Some browsers add noise to pixels, and a file changes with its tags. Either name will do.
    const named = this.#ledger ? [await file.arrayBuffer(), pixels] : [];
    return { ...seen, values, names: await Promise.all(named.map(checksum)) };
  }

  /**
   * What `predict` would send, byte for byte, and what that says. It spends no total.
   * @param {Photo} photo
   * @param {{withhold?: Iterable<number>}} [choices] The ids of concepts to send as absent.
   * @returns {Promise<Explanation>}
   */
  async explain(photo, { withhold = [] } = {}) {
    const withheld = this.#withheld(withhold);
    const upload = await this.#upload(photo, withheld, null);
    if (!upload) return { upload, values: [], meaning: UNFAMILIAR, concepts: [] };
    const values = unpack(this.#manifest.upload, upload);
    const concepts = this.#meanings.ofConcepts(values, withheld);
    return { upload, values, meaning: this.#meanings.ofValues(values), concepts };
  }

  /**
   * Sends the upload. For several tasks, the result has `answers` by their names.
   * @param {Photo} photo
   * @param {{withhold?: Iterable<number>, token?: string}} [choices] `token` is a bearer token.
   * @returns {Promise<Prediction>}
   */
  async predict(photo, { withhold = [], token = "" } = {}) {
    const upload = await this.#upload(photo, this.#withheld(withhold), this.#route.origin);
    if (!upload) return { label: null, unknown: true };
    const answers = await post(this.#route, upload, this.tasks, token);
    if (answers.length === 1) return answers[0];
    return { answers: Object.fromEntries(this.tasks.map((x, at) => [x.name, answers[at]])) };
  }

  /** Frees the encoder's memory. */
  close() {
    this.#graphs.close();
  }

  /** @param {Uint8Array} pixels */
  async #values(pixels) {
    const { preprocessing, unknownAbove, concepts, dictionary, files } = this.#manifest;
    const { size, channels } = preprocessing;
    const code = await this.#graphs.run(ENCODER, pixels, [size, size, channels]);
    if (unknownAbove !== null && !(Number(code.pop()) <= unknownAbove)) return null;
    if (concepts) {
      if (code.length < dictionary)
        throw new SpecprivError("graph", "The encoder gives no concepts.");
      const reached = code.slice(-dictionary);
      return concepts.map(({ id, levels }) => levels.filter((x) => reached[id] >= x).length);
    }
    return POLICY in files
      ? this.#graphs.run(POLICY, Float32Array.from(code), [code.length])
      : code;
  }

  /**
   * Withheld values are blanked last of all, so that every choice of them shares one draw.
   * @param {Photo} photo
   * @param {Set<number>} withheld
   * @param {string | null} server
   */
  async #upload({ values, names }, withheld, server) {
    if (!values) return null;
    const { upload: layout, concepts } = this.#manifest;
    let upload = pack(layout, values);
    if (this.#ledger) {
      // The provider chooses the hash. Were the concepts not in the key, it could have one
      // concept's stored value sent in another's place, where nothing withholds it.
      const { policy_hash, length, radices, epsilon } = layout;
      const policy = JSON.stringify([policy_hash, length, radices, epsilon, concepts]);
      const fresh = { policy, bits: this.bits, epsilon: this.epsilon, upload };
      upload = await this.#ledger.upload(names, fresh, server);
    }
    if (!concepts) return upload;
    const kept = unpack(layout, upload).map((x, at) => (withheld.has(concepts[at].id) ? 0 : x));
    return pack({ ...layout, epsilon: null }, kept);
  }

  /** @param {Iterable<number>} ids */
  #withheld(ids) {
    const { concepts, dictionary } = this.#manifest;
    const withheld = new Set(ids);
    for (const id of withheld) {
      if (!concepts || !Number.isInteger(id) || id < 0 || id >= dictionary) {
        const fault = concepts
          ? `${JSON.stringify(id)} is no concept's id`
          : "This release is not made of concepts";
        throw new SpecprivError("usage", `${fault}, so it cannot be withheld. Nothing was sent.`);
      }
    }
    return withheld;
  }
}

/**
 * @param {import("./wire.js").Layout} layout
 * @param {Options} options
 */
function requireWithinCaps(layout, { maxBits = Infinity, maxEpsilon = Infinity, ...totals }) {
  const { totalBits = Infinity, totalEpsilon = Infinity } = totals;
  if (
    ![maxBits, maxEpsilon, totalBits, totalEpsilon].every((x) => typeof x === "number" && x >= 0)
  ) {
    throw new SpecprivError("usage", "The limits on bits and on epsilon must be numbers from 0.");
  }
  const [bits, epsilon] = [bitsOf(layout), layout.epsilon ?? Infinity];
  let fault;
  if (bits > maxBits) {
    fault = `This service asks for ${bits} bit(s) about each photo, and your limit is ${maxBits}.`;
  } else if (epsilon > maxEpsilon) {
    const has = layout.epsilon ? `randomises less (epsilon ${epsilon})` : "does not randomise";
    fault = `This service ${has}, and your limit is epsilon ${maxEpsilon}.`;
  }
  if (fault) throw new SpecprivError("limit", `${fault} Nothing was sent.`);
}
