// What is worth a look: units that follow a feature of the text, and predictions that stand out.
// A feature is a number for each place, as things stand once its symbol has been read.

const whole = texts.join("");
const placeOfOffset = places.flatMap((at) => Array(texts[at].length).fill(at));

// 1 within the matches of a pattern, but for the last `spare` characters of each.
function matching(pattern, spare = 0) {
  const feature = places.map(() => 0);
  for (const { 0: match, index } of whole.matchAll(pattern)) {
    for (let i = index; i < index + match.length - spare; i++) feature[placeOfOffset[i]] = 1;
  }
  for (const at of predicted) if (!texts[at]) feature[at] = feature[at - 1]; // a later byte
  return feature;
}

// A number that `next` updates with each character, and that starts again with each item.
function running(next) {
  let value = 0;
  return places.map((at) => (value = depths[at] ? [...texts[at]].reduce(next, value) : 0));
}

// A quotation ends within its paragraph or item; in single quotes, within its line.
const QUOTATION = new RegExp([
  ...['""', "“”", "„“", "«»", "»«", "「」"].map(([open, close]) =>
    `${open}(?:(?!${facts.lines ? "\\n" : "\\n\\n"})[^${close}])*${close}`),
  "(?<![\\p{L}\\p{N}])['‘].*?['’](?![\\p{L}\\p{N}])",
].join("|"), "gu");

const FEATURES = {
  quotes: () => matching(QUOTATION, 1),
  brackets: () => running((depth, one) =>
    Math.max(0, depth + "([{（".includes(one) - ")]}）".includes(one))),
  line: () => running((column, one) => ("\n\u2028".includes(one) ? 0 : column + 1)),
  word: () => running((length, one) => (/[\p{L}\p{M}\p{N}]/u.test(one) ? length + 1 : 0)),
};

// The feature for what the reader typed. A faulty regular expression throws a SyntaxError.
function typed(pattern, isRegular) {
  const source = isRegular ? pattern : pattern.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return matching(new RegExp(facts.bytes ? source : source.normalize("NFC"), "gmu"));
}

const stretchesOf = (feature) => places.filter((at) => feature[at] && !feature[at - 1]).length;

// The units with the largest correlation `r`, of either sign, over the text's symbols.
function followers(feature, count) {
  const n = predicted.length, mean = sum(predicted.map((at) => feature[at])) / n;
  const centred = Float64Array.from(predicted, (at) => feature[at] - mean);
  const spread = sum(centred.map((x) => x * x)), levels = new Uint8Array(N), found = [];
  for (let unit = 0; spread && unit < UNITS; unit++) {
    levelsOf(unit, levels);
    let total = 0, squares = 0, products = 0;
    for (let i = 0; i < n; i++) {
      const level = levels[predicted[i]];
      total += level;
      squares += level * level;
      products += level * centred[i];
    }
    const own = squares - (total * total) / n;
    if (own > 0) found.push({ unit, r: products / Math.sqrt(own * spread) });
  }
  return found.sort((a, b) => Math.abs(b.r) - Math.abs(a.r)).slice(0, count);
}

// The places with the highest scores. No two are side by side, or alike.
function standingOut(score, count, kindOf = (at) => at) {
  const scores = places.map((at) => (depths[at] ? score(at) : 0)), found = [];
  for (const at of [...predicted].sort((a, b) => scores[b] - scores[a])) {
    if (found.length === count) break;
    const isNew = found.every((other) => Math.abs(other - at) > 3 && kindOf(other) !== kindOf(at));
    if (isNew) found.push(at);
  }
  return found;
}

// A prediction's most telling symbol: far back, and with a larger share than is usual on the
// further half of the way there.
function farSource(at) {
  const sums = [0], best = { distance: 1, weight: 0 };
  sharesAt(at).forEach((share, i) => {
    const half = i >> 1, weight = i && i * (share - (sums[i] - sums[half]) / (i - half));
    if (weight > best.weight) Object.assign(best, { distance: i + 1, weight });
    sums.push(sums[i] + share);
  });
  return best;
}
