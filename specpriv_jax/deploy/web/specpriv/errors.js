/**
 * @typedef {"browser" | "download" | "damaged" | "not-a-photo" | "format" | "too-large" | "graph"
 *   | "limit" | "ledger" | "usage" | "unreachable" | "token" | "outdated" | "refused"} Fault
 */

/** A problem that a person can be shown. Its `message` is plain words, and `code` is for programs. */
export class SpecprivError extends Error {
  /**
   * @param {Fault} code
   * @param {string} message
   * @param {unknown} [cause]
   */
  constructor(code, message, cause) {
    super(message, { cause });
    this.name = "SpecprivError";
    this.code = code;
  }
}
