// The page's steps: open the client, take a photo, show what would be sent, send it.

import { Client, SpecprivError } from "./specpriv/client.js";
import * as view from "./view.js";
import { part } from "./view.js";

const CAPS = `specpriv caps ${new URL(".", location.href).pathname}`;

/** @typedef {import("./specpriv/client.js").Photo} Photo */

/**
 * What the person is looking at. Only this can be sent, and it is null while anything changes.
 * @type {{photo: Photo, withhold: number[]} | null}
 */
let shown = null;
/** @type {Photo | null} */
let photo = null;
let turn = 0; // each action takes the next, and a slower, earlier one then shows nothing

/**
 * The release of the last visit sets the caps, as the installed one does for the Python client.
 * @returns {Promise<Client>}
 */
async function open() {
  let client;
  try {
    client = await Client.open(".", { ...rememberedCaps(), onProgress: view.showProgress });
  } catch (error) {
    if (!(error instanceof SpecprivError && error.code === "limit")) throw error;
    view.showStatus("");
    view.showProblem(`The service has changed since your last visit. ${error.message}`);
    part("progress").hidden = part("chooser").hidden = true;
    part("allow").hidden = false;
    await new Promise((resolve) => part("allow").addEventListener("click", resolve));
    view.showProblem("");
    part("allow").hidden = true;
    part("progress").hidden = part("chooser").hidden = false;
    part("file").focus();
    client = await Client.open(".", { onProgress: view.showProgress });
  }
  withStorage((storage) => storage.setItem(CAPS, `${client.bits} ${client.epsilon}`));
  view.showQuestion(client.tasks);
  view.showStatus("Ready. Nothing is sent until you say so.");
  return client;
}

function rememberedCaps() {
  const [maxBits, maxEpsilon] =
    withStorage((storage) => storage.getItem(CAPS))
      ?.split(" ")
      .map(Number) ?? [];
  return { maxBits, maxEpsilon };
}

/**
 * A browser that blocks storage makes every visit a first one.
 * @template T
 * @param {(storage: Storage) => T} use
 */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return undefined;
  }
}

/**
 * Runs one of the person's actions, and shows whatever goes wrong in it.
 * @param {string} status
 * @param {(client: Client, isCurrent: () => boolean) => Promise<unknown>} action
 */
async function act(status, action) {
  const own = ++turn;
  const isCurrent = () => own === turn;
  part("send").ariaDisabled = "true";
  part("result").hidden = true;
  try {
    const client = await opening;
    if (!isCurrent()) return;
    view.showProblem("");
    if (status) view.showStatus(status);
    await action(client, isCurrent);
  } catch (error) {
    if (isCurrent()) fail(error);
  }
  if (isCurrent()) part("send").ariaDisabled = String(!shown);
}

/** @param {unknown} error */
function fail(error) {
  const known = error instanceof SpecprivError ? error : null;
  if (!known || known.cause) console.warn(error, known?.cause);
  view.showStatus("");
  view.showProblem(known?.message ?? "Something went wrong in this page. Reload it.");
  part("reload").hidden = Boolean(
    known && !["outdated", "download", "damaged", "graph"].includes(known.code),
  );
  if (known?.code === "token") {
    part("token-field").hidden = false;
    part("token").focus();
  }
}

/** @param {FileList | null | undefined} files */
function choose(files) {
  const [file, ...others] = files ?? [];
  if (!file) return;
  shown = photo = null;
  part("review").hidden = true;
  act("Reading the photo…", async (client, isCurrent) => {
    if (others.length) throw new SpecprivError("usage", "Choose one photo at a time.");
    const encoded = await client.encode(file);
    if (!isCurrent()) return;
    view.showPhoto(file, (photo = encoded));
    const explanation = await review(client, isCurrent);
    if (!explanation) return;
    view.arrangeConcepts(explanation.concepts);
    part("review").hidden = false;
    part("review-title").focus();
  });
}

/**
 * Shows what would be sent, and gives it unless a later action has begun.
 * @param {Client} client
 * @param {() => boolean} isCurrent
 */
async function review(client, isCurrent) {
  if (!photo) return;
  const choice = { photo, withhold: view.withheld() };
  const explanation = await client.explain(photo, choice);
  if (!isCurrent()) return;
  view.showUpload(explanation, client.bits);
  view.showStatus(
    explanation.upload ? "Nothing is sent until you press Send." : "Nothing was sent.",
  );
  shown = choice;
  return explanation;
}

function send() {
  const [choice, token] = [shown, /** @type {HTMLInputElement} */ (part("token")).value.trim()];
  if (!choice || part("send").ariaDisabled === "true") return;
  act("Sending…", async (client, isCurrent) => {
    const reply = await client.predict(choice.photo, { withhold: choice.withhold, token });
    if (!isCurrent() || "unknown" in reply) return;
    const { tasks } = client;
    view.showAnswers(tasks, "answers" in reply ? tasks.map((x) => reply.answers[x.name]) : [reply]);
    view.showStatus("The message was sent.");
    part("result").hidden = false;
    part("result-title").focus();
    part("result").scrollIntoView({ block: "nearest" });
  });
}

const opening = open();
opening.catch(fail).finally(() => (part("progress").hidden = true));

for (const input of document.querySelectorAll("#chooser input")) {
  input.addEventListener("change", () => {
    const picker = /** @type {HTMLInputElement} */ (input);
    choose(picker.files);
    picker.value = ""; // so that the same file can be chosen again
  });
}
for (const kind of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
  document.addEventListener(kind, (event) => {
    event.preventDefault(); // or the browser would leave the page to show the file
    part("chooser").classList.toggle("dropping", kind === "dragover");
    if (kind === "drop") choose(event.dataTransfer?.files);
  });
}
part("concepts").addEventListener("change", () => {
  shown = null;
  act("", review);
});
part("sending").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
part("reload").addEventListener("click", () => location.reload());
