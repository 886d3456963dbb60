// What an upload says, in words and pictures.

import { SpecprivError } from "./errors.js";
import { MEANINGS, isList, isText } from "./manifest.js";

const MAX_CHARACTERS = 500;
const OF_MEANS = "The average photo without the concept, and then with it at its strongest.";
const OF_GALLERY = "A public picture that shows the concept.";
const OF_CONCEPTS = "The message says how strongly each of its concepts shows in the photo.";

/** @typedef {{blob: Blob, shows: string}} Picture `shows` says what it is a picture of. */

/**
 * One value of an upload.
 * @typedef {object} ExplainedConcept
 * @property {number} id
 * @property {number} value
 * @property {number} highest The largest value that it can have.
 * @property {boolean} withheld
 * @property {string} caption
 * @property {Picture[]} pictures They were fetched with the encoder, so showing one tells nobody.
 */

export class Meanings {
  #fields;
  #manifest;
  /** @type {Picture[][]} */
  #pictures;

  /**
   * @param {import("./manifest.js").Manifest} manifest
   * @param {Map<string, Uint8Array<ArrayBuffer>>} files
   */
  constructor(manifest, files) {
    this.#manifest = manifest;
    try {
      this.#fields = JSON.parse(new TextDecoder().decode(files.get(MEANINGS)));
      if (this.#fields.format_version !== 1) throw new TypeError("It has an unknown version.");
      this.#pictures = (manifest.concepts ?? []).map(({ id }) => {
        const { captions, pictures } = this.#fields.concepts[id];
        if (!isList(captions, isText)) throw new TypeError(`Concept ${id} has no caption.`);
        return pictures.map((/** @type {string} */ name) => ({
          blob: new Blob([files.get(`concept-pictures/${name}`) ?? ""], { type: "image/jpeg" }),
          shows: name.startsWith("mean-") ? OF_MEANS : OF_GALLERY,
        }));
      });
    } catch (error) {
      throw new SpecprivError("damaged", `The service's ${MEANINGS} is damaged.`, error);
    }
  }

  /** @param {number[]} values */
  ofValues(values) {
    const { concepts, upload } = this.#manifest;
    const answer = this.#fields.answers?.[values.join(",")];
    const sentences = [
      concepts ? OF_CONCEPTS : line(this.#fields.values),
      answer && `This one stands for ${line(answer)}.`,
      upload.epsilon && `It is randomised at epsilon ${upload.epsilon}, so it may be untrue.`,
    ];
    return sentences.filter(Boolean).join(" ");
  }

  /**
   * A caption is that of the highest level that its value claims, or else of the lowest.
   * @param {number[]} values
   * @param {Set<number>} withheld
   * @returns {ExplainedConcept[]}
   */
  ofConcepts(values, withheld) {
    return (this.#manifest.concepts ?? []).map(({ id, levels }, at) => ({
      id,
      value: values[at],
      highest: levels.length,
      withheld: withheld.has(id),
      caption: line(
        this.#fields.concepts[id].captions.slice(0, levels[Math.max(values[at], 1) - 1]).at(-1),
      ),
      pictures: this.#pictures[at],
    }));
  }
}

/** @param {unknown} text */
function line(text) {
  return isText(text) ? text.slice(0, MAX_CHARACTERS) : "";
}
