// Puts things on the page. Whatever came from the service goes in as text, never as markup.

import { HEADER_BYTES, toHex } from "./specpriv/wire.js";

const [MOST_CLASSES, MOST_CONCEPTS, RUNNERS_UP] = [6, 6, 2];
const PERCENT = new Intl.NumberFormat("en", { style: "percent" });

/** @typedef {import("./specpriv/meanings.js").ExplainedConcept} Concept */
/** @typedef {import("./specpriv/manifest.js").Task} Task */

/** @param {string} id */
export function part(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} text What is going on. A screen reader says it. */
export function showStatus(text) {
  part("status").textContent = text;
}

/** @type {import("./specpriv/downloads.js").Progress} */
export function showProgress(loaded, total) {
  if (part("progress").hidden) return; // one file has failed, and another is still arriving
  const text = `Downloading the encoder, ${(total / 1e6).toFixed(1)} MB. It is kept for your next visit.`;
  if (part("status").textContent !== text) showStatus(text);
  Object.assign(part("progress"), { max: total, value: loaded });
}

/** @param {string} message Empty for none. */
export function showProblem(message) {
  part("problem").textContent = message;
  if (message) part("problem").scrollIntoView({ block: "nearest" });
}

/** @param {Task[]} tasks */
export function showQuestion(tasks) {
  const asked = tasks.map(({ name, classes }) => {
    const choices =
      classes.length > MOST_CLASSES ? `one of ${classes.length}` : classes.join(" or ");
    return element(
      "span",
      " ",
      element("b", element("bdi", name)),
      ": ",
      element("bdi", choices),
      ".",
    );
  });
  part("question").replaceChildren("The service answers", ...asked);
  part("question").hidden = false;
}

/**
 * @param {Blob} file
 * @param {import("./specpriv/client.js").Photo} photo
 */
export function showPhoto(file, { width, height, preview }) {
  const canvas = /** @type {HTMLCanvasElement} */ (part("preview"));
  [canvas.width, canvas.height] = [preview.width, preview.height];
  canvas.getContext("2d")?.drawImage(preview, 0, 0);
  preview.close();
  part("photo-size").replaceChildren(
    element("b", bytes(file.size)),
    `, ${width}\u00a0×\u00a0${height} pixels`,
  );
}

/**
 * @param {import("./specpriv/client.js").Explanation} explanation
 * @param {number} bits
 */
export function showUpload({ upload, meaning, concepts }, bits) {
  const spaced = (/** @type {Uint8Array} */ some) => toHex(some).replace(/..\B/g, "$& ");
  part("review-title").textContent = upload
    ? "Check what would be sent"
    : "This photo is unfamiliar";
  part("header").textContent = upload && spaced(upload.subarray(0, HEADER_BYTES));
  part("payload").textContent = upload && spaced(upload.subarray(HEADER_BYTES));
  const note = `. The first ${HEADER_BYTES} name the service. The rest holds ${count(bits, "bit")} about the photo.`;
  part("upload-size").replaceChildren(
    ...(upload ? [element("b", bytes(upload.length)), note] : ["Nothing."]),
  );
  part("meaning").textContent = meaning;
  part("send").textContent = `Send these ${bytes(upload?.length ?? 0)}`;
  part("sending").hidden = !upload;
  part("concepts").hidden = !concepts.length;
  concepts.forEach(showConcept);
}

/**
 * A concept's row is made once, so that a change leaves the keyboard's focus on its box.
 * @param {Concept} concept
 */
function showConcept(concept) {
  const { id, value, highest, withheld, caption } = concept;
  if (!document.getElementById(`concept-${id}`)) part("concept-list").append(conceptRow(concept));
  const present = highest > 1 ? `present (${value}\u00a0of\u00a0${highest})` : "present";
  const state = withheld ? "withheld" : value ? present : "absent";
  part(`concept-${id}`).textContent = `Concept ${id}: ${state}`;
  part(`caption-${id}`).textContent = caption;
}

/** @param {Concept} concept */
function conceptRow({ id, pictures }) {
  const box = Object.assign(element("input"), { type: "checkbox", value: id });
  box.setAttribute("aria-label", `Withhold concept ${id}`);
  box.setAttribute("aria-describedby", `concept-${id} caption-${id}`);
  const images = pictures.map(({ blob, shows }) =>
    Object.assign(element("img"), { src: URL.createObjectURL(blob), alt: shows }),
  );
  const note = [...new Set(pictures.map((x) => x.shows))].join(" ");
  return element(
    "li",
    Object.assign(element("b"), { id: `concept-${id}` }),
    element("label", box, "Withhold"),
    element("p", Object.assign(element("bdi"), { id: `caption-${id}` })),
    ...(note ? [element("figure", ...images, element("figcaption", note))] : []),
  );
}

/**
 * Of many concepts, folds away those that a new photo lacks.
 * @param {Concept[]} concepts
 */
export function arrangeConcepts(concepts) {
  const folded = concepts.filter((x) => concepts.length > MOST_CONCEPTS && !x.value && !x.withheld);
  for (const concept of concepts) {
    const row = /** @type {HTMLElement} */ (part(`concept-${concept.id}`).parentElement);
    part(folded.includes(concept) ? "absent-list" : "concept-list").append(row);
  }
  part("absent-count").textContent = count(folded.length, "absent concept");
  part("absent").hidden = !folded.length;
}

/** The ids of the concepts whose boxes are ticked. They stay so for the next photo. */
export function withheld() {
  const boxes = [...part("concepts").querySelectorAll("input")];
  return boxes.filter((box) => box.checked).map((box) => Number(box.value));
}

/**
 * @param {Task[]} tasks
 * @param {import("./specpriv/client.js").Answer[]} answers
 */
export function showAnswers(tasks, answers) {
  const lines = answers.flatMap(({ label, top }, at) => {
    const scores = top
      .slice(0, 1 + RUNNERS_UP)
      .flatMap((x, place) => [
        place ? ", " : "The model's scores: ",
        element("bdi", x.label),
        ` ${PERCENT.format(x.score)}`,
      ]);
    const said = element(
      "p",
      element("bdi", tasks[at].name),
      ": ",
      element("b", element("bdi", label)),
    );
    return [
      Object.assign(said, { className: "answer" }),
      Object.assign(element("p", ...scores, "."), { className: "quiet" }),
    ];
  });
  part("answers").replaceChildren(...lines);
}

/**
 * @param {string} tag
 * @param {(Node | string)[]} children
 */
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

/** @type {(number: number, unit: string) => string} */
const count = (number, unit) => `${number.toLocaleString("en")} ${unit}${number === 1 ? "" : "s"}`;

/** @param {number} number */
const bytes = (number) => count(number, "byte");
