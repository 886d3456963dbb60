// From a file to the encoder's input. The browser decodes it, upright and in sRGB.

import { SpecprivError } from "./errors.js";
import { cut } from "./resize.js";

const MAX_MEGABYTES = 100;
const MAX_MEGAPIXELS = 65;
const MAX_SIDE = 16384; // of a canvas, in every browser
// A JPEG that is reduced keeps this many pixels on its shorter side, and this many for each pixel
// of the result, as in the Python client.
const LEAST_SIDE = 256;
const OVERSAMPLING = 1.5;
const MOST_HALVINGS = 3;
const PREVIEW_SIDE = 480;
const PHOTO_NAME = /\.(hei[cf]s?|hif|avif|tiff?|jxl|dng|cr[23]|nef|arw|p[gp]m)$/i;

/** @typedef {ImageBitmap | OffscreenCanvas} Picture */

/**
 * @param {Blob} file
 * @param {import("./manifest.js").Preprocessing} preprocessing
 * @returns {Promise<{width: number, height: number, pixels: Uint8ClampedArray<ArrayBuffer>,
 *   preview: ImageBitmap}>}
 */
export async function readPhoto(file, preprocessing) {
  if (file.size > MAX_MEGABYTES * 1e6) throw tooLarge(`${MAX_MEGABYTES} MB`);
  const stated = await statedSize(file);
  if (stated.width * stated.height > MAX_MEGAPIXELS * 1e6) {
    throw tooLarge(`${MAX_MEGAPIXELS} megapixels`);
  }
  if (Math.max(stated.width, stated.height) > MAX_SIDE) {
    throw tooLarge(`${MAX_SIDE.toLocaleString("en")} pixels a side`);
  }
  const isFirstVersion = preprocessing.version === 1;
  const bitmap = await createImageBitmap(file, {
    colorSpaceConversion: isFirstVersion ? "none" : "default",
  }).catch((error) => Promise.reject(unreadable(file, error)));
  try {
    const { width, height } = bitmap;
    const least = Math.max(
      LEAST_SIDE,
      Math.ceil((OVERSAMPLING * preprocessing.size) / preprocessing.crop),
    );
    /** @type {Picture} */
    let picture = bitmap;
    const halvings = !isFirstVersion && (await isJpeg(file)) ? MOST_HALVINGS : 0;
    for (let n = 1; n <= halvings && 2 ** n * least <= Math.min(width, height); n++)
      picture = halved(picture);
    const pixels = cut(onWhite(picture), preprocessing);
    const scale = Math.min(1, PREVIEW_SIDE / Math.max(width, height));
    const [resizeWidth, resizeHeight] = [width, height].map((x) => Math.ceil(scale * x));
    return {
      width,
      height,
      pixels,
      preview: await createImageBitmap(picture, { resizeWidth, resizeHeight }),
    };
  } finally {
    bitmap.close();
  }
}

/**
 * An image element reads only the file's header until it is painted.
 * @param {Blob} file
 * @returns {Promise<{width: number, height: number}>}
 */
function statedSize(file) {
  const image = new Image();
  return new Promise((resolve, reject) => {
    image.onload = () => resolve({ width: image.naturalWidth, height: image.naturalHeight });
    image.onerror = (error) => reject(unreadable(file, error));
    image.src = URL.createObjectURL(file);
  }).finally(() => URL.revokeObjectURL(image.src));
}

/** @param {Blob} file */
async function isJpeg(file) {
  const start = new Uint8Array(await file.slice(0, 2).arrayBuffer());
  return start[0] === 0xff && start[1] === 0xd8;
}

/**
 * The means of 2 x 2 pixels. The Python client gets nearly these, by decoding at a reduced scale.
 * @param {Picture} picture
 */
function halved(picture) {
  const [width, height] = [picture.width, picture.height].map((x) => Math.ceil(x / 2));
  const context = blank(width, height);
  context.drawImage(picture, 0, 0, width, height);
  return context.canvas;
}

/**
 * @param {number} width
 * @param {number} height
 */
function blank(width, height) {
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  return /** @type {OffscreenCanvasRenderingContext2D} */ (context);
}

/**
 * @param {Picture} picture
 * @returns {import("./resize.js").Source}
 */
function onWhite(picture) {
  const { width, height } = picture;
  const context = blank(width, 1);
  return {
    width,
    height,
    rows(top, count) {
      if (context.canvas.height < count) context.canvas.height = count;
      context.fillStyle = "white";
      context.fillRect(0, 0, width, count);
      context.drawImage(picture, 0, -top);
      return context.getImageData(0, 0, width, count).data;
    },
  };
}

/** @param {string} limit */
function tooLarge(limit) {
  return new SpecprivError("too-large", `This file is over ${limit}. Choose a smaller photo.`);
}

/**
 * @param {Blob} file
 * @param {unknown} cause
 */
function unreadable(file, cause) {
  if (file.type.startsWith("image/") || (file instanceof File && PHOTO_NAME.test(file.name))) {
    const message =
      "This browser cannot read this picture. It is damaged, or in a format such as HEIC or " +
      "TIFF. Save it as a JPEG or a PNG, and choose that.";
    return new SpecprivError("format", message, cause);
  }
  return new SpecprivError(
    "not-a-photo",
    "This file is not a photo. Choose a JPEG or a PNG.",
    cause,
  );
}
