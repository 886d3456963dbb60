// What has been uploaded about each photo, across tabs and visits. Under an epsilon, fresh draws
// for one photo would average out to its true values, so its first draw is kept and repeated.

import { SpecprivError } from "./errors.js";

const [DATABASE, VERSION] = ["specpriv-ledger", 1];
const ROUNDING = 1 + 1e-12; // 0.1 + 0.2 is within a total of 0.3

/**
 * @typedef {object} Entry One photo's upload under one policy.
 * @property {string} policy All that gives its bytes their meaning.
 * @property {number} bits
 * @property {number} epsilon Infinite for an upload that is not randomised.
 * @property {Uint8Array<ArrayBuffer>} upload
 * @property {string[]} servers The origins that it was sent to. Until then it is only a draft.
 */

/**
 * The most that all uploads of one photo may come to.
 * @typedef {object} Totals
 * @property {number} bits
 * @property {number} epsilon
 * @property {number} epsilonAtOneServer Or a server could get draw after draw under new hashes.
 */

export class Ledger {
  #totals;

  /** @param {Totals} totals */
  constructor(totals) {
    this.#totals = totals;
  }

  /**
   * The photo's one upload under the policy of `fresh`, which is `fresh` itself the first time.
   * It is stored before it is returned.
   * @param {string[]} names Hashes, any one of which identifies the photo.
   * @param {Omit<Entry, "servers">} fresh
   * @param {string | null} server Where it is about to be sent. With null, nothing is spent.
   */
  async upload(names, fresh, server) {
    /** @type {IDBDatabase | undefined} */
    let database;
    try {
      database = await open();
      // Tabs take turns at such a transaction, so two cannot spend the same remainder.
      const transaction = database.transaction(["names", "photos"], "readwrite", {
        durability: "strict",
      });
      const upload = await this.#record(transaction, names, fresh, server);
      await new Promise((resolve, reject) => {
        transaction.oncomplete = resolve;
        transaction.onabort = () => reject(transaction.error);
      });
      return upload;
    } catch (error) {
      if (error instanceof SpecprivError) throw error;
      const message =
        "This browser does not let the page remember what it sent, so repeats could add up. " +
        "Nothing was sent. Allow this site to store data.";
      throw new SpecprivError("ledger", message, error);
    } finally {
      database?.close();
    }
  }

  /**
   * @param {IDBTransaction} transaction
   * @param {string[]} names
   * @param {Omit<Entry, "servers">} fresh
   * @param {string | null} server
   */
  async #record(transaction, names, fresh, server) {
    const [known, photos] = ["names", "photos"].map((x) => transaction.objectStore(x));
    const ids = await Promise.all(names.map((name) => result(known.get(name))));
    const photo = ids.find(Boolean) ?? names[0];
    /** @type {Entry[]} */
    const entries = (await result(photos.get(photo))) ?? [];
    let entry = entries.find((x) => x.policy === fresh.policy);
    if (!entry) entries.push((entry = { ...fresh, servers: [] }));
    if (server && !entry.servers.includes(server)) {
      entry.servers.push(server);
      this.#requireRoom(entries, server);
    }
    names.forEach((name) => known.put(photo, name));
    photos.put(entries, photo);
    return entry.upload;
  }

  /**
   * @param {Entry[]} entries
   * @param {string} server
   */
  #requireRoom(entries, server) {
    const sum = (/** @type {Entry[]} */ some, /** @type {"bits" | "epsilon"} */ field) =>
      some.reduce((all, x) => all + x[field], 0);
    const sent = entries.filter((x) => x.servers.length);
    const sentHere = sent.filter((x) => x.servers.includes(server));
    const { bits, epsilon, epsilonAtOneServer } = this.#totals;
    let fault;
    if (sum(sent, "bits") > bits) {
      fault = `This photo's uploads would come to ${sum(sent, "bits")} bit(s), over the total of ${bits}.`;
    } else if (sum(sent, "epsilon") > epsilon * ROUNDING) {
      fault = `This photo's uploads would come to more than the total epsilon of ${epsilon}.`;
    } else if (sum(sentHere, "epsilon") > epsilonAtOneServer * ROUNDING) {
      fault =
        "You sent this photo to an earlier version of this service. Together the two messages " +
        `would give away more than its limit (epsilon ${epsilonAtOneServer}).`;
    }
    if (fault) throw new SpecprivError("limit", `${fault} Nothing was sent.`);
  }
}

function open() {
  const request = indexedDB.open(DATABASE, VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("names"); // from a hash to its photo
    request.result.createObjectStore("photos"); // from a photo to its entries
  };
  return result(request);
}

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
