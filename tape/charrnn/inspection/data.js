// The numbers that `packing.py` wrote, and the text. A place is a symbol, or a sequence's opening.

const ids = unpack(facts.ids, Uint32Array), depths = unpack(facts.depths, Uint32Array);
const surprise = unpack(facts.surprise, Float32Array), ranks = unpack(facts.ranks, Uint32Array);
const N = ids.length, places = [...ids.keys()], predicted = places.filter((at) => depths[at]);
const noun = facts.words ? "symbol" : facts.bytes ? "byte" : "character";

const symbolAt = (at) => facts.symbols[ids[at]];
const isLabel = (at) => ids[at] >= facts.firstLabel;
const chanceAt = (at) => Math.exp(-surprise[at]);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const characters = sum(predicted.map((at) => [...symbolAt(at)].length));

// What each place adds to the text. The first byte of a character stands for all of it.
const texts = places.map((at) => (depths[at] ? symbolAt(at) : ""));
if (facts.bytes) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  for (const at of predicted.filter((one) => texts[one] > "\x7f")) {
    if (!texts[at]) continue;
    const bytes = Uint8Array.from(texts.slice(at, at + 4), (byte) => byte.charCodeAt(0));
    const [character] = decoder.decode(bytes);
    if (character !== "\ufffd") texts.fill("", at, at + toBytes(character).length);
    texts[at] = character;
  }
}

// The likeliest symbols at a place, each with its `id` and its `chance`.
const expectedIds = unpack(facts.expected, Uint32Array), chances = unpack(facts.chances, Float32Array);
function expectedAt(at) {
  const K = expectedIds.length / N;
  return Array.from({ length: K }, (_, k) => ({ id: expectedIds[at * K + k], chance: chances[at * K + k] }));
}

// The shares of a prediction's gradient that fall 1, 2, … places before it.
const shareCodes = unpack(facts.shares.codes, Uint16Array);
function sharesAt(at) {
  const { steps, nothing } = facts.shares, first = at * facts.reach;
  const codes = shareCodes.subarray(first, first + Math.min(depths[at], facts.reach));
  return Array.from(codes, (code) => (code === nothing ? 0 : 2 ** (-code / steps)));
}

// Units are numbered through the layers, then the kinds, then the `index` within a kind.
const UNITS = facts.layers * facts.kinds.length * facts.hidden, BITS = facts.units.bits;
const lows = unpack(facts.units.lows, Float32Array), highs = unpack(facts.units.highs, Float32Array);
const unitOf = (layer, kind, index) => (layer * facts.kinds.length + kind) * facts.hidden + index;
const stepOf = (unit) => (highs[unit] - lows[unit]) / (2 ** BITS - 1);
let packedLevels = null; // most of the page, and so left as text until it is needed

function partsOf(unit) {
  const row = Math.floor(unit / facts.hidden), kinds = facts.kinds.length;
  return { layer: Math.floor(row / kinds), kind: row % kinds, index: unit % facts.hidden };
}

function levelsOf(unit, levels = new Uint8Array(N)) {
  const bytes = (packedLevels ??= unpack(facts.units.levels, Uint8Array));
  const first = unit * Math.ceil((N * BITS) / 8), last = bytes.length - 1, mask = 2 ** BITS - 1;
  for (let at = 0, bit = 0; at < N; at++, bit += BITS) {
    const i = first + (bit >> 3);
    levels[at] = ((bytes[i] | (bytes[i < last ? i + 1 : i] << 8)) >> (bit & 7)) & mask;
  }
  return levels;
}

const valuesOf = (unit) => Array.from(levelsOf(unit), (level) => lows[unit] + level * stepOf(unit));
