// The module's pure parts, against the vectors that the Python client shares.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { parseManifest } from "../../specpriv_jax/deploy/web/specpriv/manifest.js";
import { randomise, secureDraw } from "../../specpriv_jax/deploy/web/specpriv/randomiser.js";
import { cut } from "../../specpriv_jax/deploy/web/specpriv/resize.js";
import { routeOf } from "../../specpriv_jax/deploy/web/specpriv/transport.js";
import { bitsOf, pack, toHex, unpack } from "../../specpriv_jax/deploy/web/specpriv/wire.js";

const vectors = JSON.parse(readFileSync(new URL("vectors.json", import.meta.url), "utf8"));

function source(width, height, byte) {
  const rgba = Uint8ClampedArray.from({ length: 4 * width * height }, (_, at) =>
    at % 4 === 3 ? 255 : byte(3 * (at >> 2) + (at % 4)),
  );
  const rows = (top, count) => rgba.slice(4 * width * top, 4 * width * (top + count));
  return { width, height, rows };
}

test("resizing gives Pillow's bytes", () => {
  for (const { width, height, framing, sha256 } of vectors.resizing) {
    const picture = source(width, height, (i) => Math.imul(Math.imul(i, i), 2654435761) >>> 24);
    const found = createHash("sha256").update(cut(picture, framing)).digest("hex");
    assert.equal(found, sha256, JSON.stringify({ width, height, framing }));
  }
});

test("packing gives the Python client's bytes, and unpacking undoes it", () => {
  for (const { layout, values, bits, upload } of vectors.packing) {
    assert.deepEqual([toHex(pack(layout, values)), bitsOf(layout)], [upload, bits]);
    assert.deepEqual(unpack(layout, pack(layout, values)), values.map(Math.fround));
  }
});

test("nothing beyond the cap is packed", () => {
  const [{ layout }] = vectors.packing;
  for (const values of [[4, 0], [-1, 0], [0.5, 0], [NaN, 0], [0], [0, 0, 0]]) {
    assert.throws(() => pack(layout, values), { code: "graph" });
  }
  assert.throws(() => pack({ ...layout, radices: null }, [1e39, 0]), { code: "graph" });
});

test("the same draws give the Python client's index", () => {
  for (const { count, epsilon, places, sent } of vectors.randomising) {
    const left = places.map(BigInt);
    const draw = (limit) => (limit * left.shift()) >> 64n;
    assert.equal(randomise(0n, BigInt(count), epsilon, draw), BigInt(sent));
  }
});

test("the system's draws are uniform, and an upload is true as often as epsilon says", () => {
  const [counts, rounds] = [[0, 0, 0, 0, 0], 20_000];
  for (let i = 0; i < rounds; i++) counts[secureDraw(5n)]++;
  assert.equal(counts.length, 5);
  for (const count of counts) assert.ok(Math.abs(count / rounds - 0.2) < 0.02); // 7 deviations
  const layout = { ...vectors.packing[0].layout, epsilon: 1 };
  const draws = Array.from({ length: rounds }, () => pack(layout, [3, 1]).at(-1));
  assert.ok(Math.abs(draws.filter((x) => x === 7).length / rounds - Math.E / (Math.E + 7)) < 0.022);
});

test("a manifest that could slip past a cap is refused", () => {
  const facts = { sha256: "0".repeat(64), bytes: 1 };
  const files = { "encoder.onnx": facts, "meanings.json": facts };
  const { layout: upload } = vectors.packing[0];
  const good = {
    format_version: 3,
    tasks: [{ name: "pet", classes: ["cat", "dog"] }],
    upload,
    preprocessing: { size: 4, channels: 3 },
    dictionary: 9,
    concepts: [
      [8, 1, 2, 3],
      [0, 5],
    ],
    web: { format_version: 1, files },
  };
  assert.deepEqual(parseManifest(good).concepts[1], { id: 0, levels: [5] });
  for (const fault of [
    { upload: { ...upload, radices: [4, 2.5] } },
    { upload: { ...upload, epsilon: -1 } },
    { upload: { ...upload, epsilon: undefined } },
    { upload: { ...upload, epsilon: 1, radices: null }, concepts: null },
    { upload: { ...upload, policy_hash: "00" } },
    {
      concepts: [
        [8, 1, 2, 3],
        [8, 5],
      ],
    },
    {
      concepts: [
        [9, 1, 2, 3],
        [0, 5],
      ],
    },
    {
      concepts: [
        [8, 1, 2],
        [0, 5],
      ],
    },
    { format_version: 4 },
    { preprocessing: { size: 1e6, channels: 3 } },
    { tasks: [] },
    { web: { format_version: 1, files: { ...files, "//elsewhere.example/a": facts } } },
  ]) {
    assert.throws(
      () => parseManifest({ ...good, ...fault }),
      { code: "damaged" },
      JSON.stringify(fault),
    );
  }
  assert.throws(() => parseManifest({ ...good, format_version: 5 }), { code: "outdated" });
});

test("uploads go over HTTPS, or stay on this device", () => {
  const route = (address) => routeOf(new URL(address)).href;
  assert.equal(route("https://service.example/pets/"), "https://service.example/pets/v1/predict");
  assert.equal(route("https://service.example//a/"), "https://service.example//a/v1/predict");
  assert.equal(route("http://[::1]:8000"), "http://[::1]:8000/v1/predict");
  assert.throws(() => route("http://127.0.0.1.example"), { code: "usage" });
});
