// Randomised response on an index: local differential privacy for the whole photo.

/** @typedef {(limit: bigint) => bigint} Draw Gives a uniform whole number below `limit`. */

/**
 * The chance to send the true index rather than a uniform draw from all `count`:
 *
 *     keep = (e^epsilon - 1) / (e^epsilon - 1 + count)
 *
 * @param {bigint} count
 * @param {number} epsilon
 * @returns {[numerator: bigint, denominator: bigint]}
 */
export function keepProbability(count, epsilon) {
  let [scaled, unit] = [Math.expm1(epsilon), 1n];
  while (!Number.isInteger(scaled)) [scaled, unit] = [2 * scaled, 2n * unit];
  // Shrinking past the float's rounding error keeps the bound true in exact arithmetic.
  const odds = BigInt(scaled) * (2n ** 48n - 1n);
  return [odds, odds + count * unit * 2n ** 48n];
}

/**
 * @param {bigint} index
 * @param {bigint} count
 * @param {number} epsilon
 * @param {Draw} [draw] Only tests pass one.
 */
export function randomise(index, count, epsilon, draw = secureDraw) {
  const [numerator, denominator] = keepProbability(count, epsilon);
  return draw(denominator) < numerator ? index : draw(count);
}

/** @type {Draw} */
export function secureDraw(limit) {
  const bits = limit.toString(2).length;
  for (;;) {
    const bytes = crypto.getRandomValues(new Uint8Array(Math.ceil(bits / 8)));
    const drawn = BigInt.asUintN(
      bits,
      bytes.reduce((sum, x) => (sum << 8n) | BigInt(x), 0n),
    );
    if (drawn < limit) return drawn; // a remainder would favour small numbers
  }
}
