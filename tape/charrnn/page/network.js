// The network, and the odds of what follows a text. Whatever runs the network is a generator that
// yields after each layer, so that its caller can let the browser draw. No state is ever changed.

const { symbols, hidden: H } = facts;
const idOf = new Map(symbols.map((symbol, id) => [symbol, id]));
const characterCount = [...facts.vocabulary].length;
const hasWords = symbols.length > characterCount;
const notLetter = /([^\p{L}\p{M}\p{N}])/u;

function linear(packedWeight, packedBias) {
  const weight = unpack(packedWeight), bias = unpack(packedBias);
  return (x) => {
    const y = new Float64Array(bias), n = x.length;
    for (let row = 0; row < y.length; row++) {
      let sum = 0;
      for (let i = 0, at = row * n; i < n; i++) sum += weight[at + i] * x[i];
      y[row] += sum;
    }
    return y;
  };
}

const embedding = Float64Array.from(unpack(facts.embedding.weight));
const E = embedding.length / (symbols.length + facts.labels.length);
const readOut = linear(facts.readOut.weight, facts.readOut.bias);
const layers = facts.layers.map((layer) => ({
  fromInput: linear(layer.weight_ih, layer.bias_ih),
  fromHidden: linear(layer.weight_hh, layer.bias_hh),
}));

// A layer's next state, from p = W_ih x + b_ih and q = W_hh h + b_hh. Gates are in PyTorch's order.
const sigmoid = (x) => 1 / (1 + Math.exp(-x));
const cell = {
  rnn: (p, q) => ({ h: p.map((_, i) => Math.tanh(p[i] + q[i])) }),
  gru: (p, q, { h }) => ({
    h: h.map((old, i) => {
      const r = sigmoid(p[i] + q[i]), z = sigmoid(p[H + i] + q[H + i]);
      return z * old + (1 - z) * Math.tanh(p[2 * H + i] + r * q[2 * H + i]);
    }),
  }),
  lstm(p, q, state) {
    const gate = (k, i) => p[k * H + i] + q[k * H + i];
    const c = state.c.map((old, i) =>
      sigmoid(gate(1, i)) * old + sigmoid(gate(0, i)) * Math.tanh(gate(2, i)));
    return { c, h: c.map((value, i) => sigmoid(gate(3, i)) * Math.tanh(value)) };
  },
}[facts.cell];

// A place in a text is the layers' `states`, and the `fragment` of a word that they have not seen.
function* feed(place, ids) {
  const states = [...place.states];
  for (const id of ids) {
    let x = embedding.subarray(id * E, (id + 1) * E);
    for (const [depth, { fromInput, fromHidden }] of layers.entries()) {
      states[depth] = cell(fromInput(x), fromHidden(states[depth].h), states[depth]);
      x = states[depth].h;
      yield;
    }
  }
  return { states, fragment: "", empty: place.empty && !ids.length };
}

// The place before any text, for a label's index or null.
function* begin(label) {
  const zeros = new Float64Array(H), states = layers.map(() => ({ h: zeros, c: zeros }));
  const first = label === null ? idOf.get(facts.start) : symbols.length + label;
  return { ...(yield* feed({ states }, [first])), empty: true };
}

const spelled = (text) => Array.from(text, (character) => idOf.get(character));

// The place after more text, all of whose characters are known. Its last word may yet go on.
function* read(place, text) {
  const runs = hasWords ? (place.fragment + text).split(notLetter) : [text, ""];
  const fragment = runs.pop();
  const ids = runs.flatMap((run) => (idOf.has(run) ? idOf.get(run) : spelled(run)));
  return { ...(yield* feed(place, ids)), fragment };
}

const logits = (place) => readOut(place.states.at(-1).h);
const largest = (values) => values.reduce((a, b) => Math.max(a, b));

function logSoftmax(values) {
  const top = largest(values);
  const total = Math.log(values.reduce((sum, value) => sum + Math.exp(value - top), 0));
  return values.map((value) => value - top - total);
}

function logOdds(place) {
  const values = logits(place);
  if (facts.lines && place.empty) values[idOf.get("\n")] = -Infinity;
  return logSoftmax(values);
}

// Each way to go on: the `text` that it adds, its `log` weight, and the `id` to feed `from` a place.
function* choices(place) {
  const after = (from, before) => Array.from(logOdds(from), (log, id) =>
    ({ text: symbols[id], log: before + log, id, from }));
  const { fragment } = place, next = after(place, 0);
  if (!fragment) return next;
  // The fragment is the start of a longer word, or is spelled out, or is a whole word.
  let found = next
    .filter(({ text }) => text !== fragment && text.startsWith(fragment))
    .map((choice) => ({ ...choice, text: choice.text.slice(fragment.length) }));
  const word = idOf.get(fragment);
  for (const ids of [spelled(fragment), ...(word >= characterCount ? [[word]] : [])]) {
    let from = place, log = 0;
    for (const id of ids) {
      log += logOdds(from)[id];
      from = yield* feed(from, [id]);
    }
    found = found.concat(after(from, log));
  }
  return found;
}

// Pairs of an added text and its probability, the likeliest first.
function probabilities(options) {
  const logs = logSoftmax(options.map(({ log }) => log)), sums = new Map();
  options.forEach(({ text }, i) => sums.set(text, (sums.get(text) ?? 0) + Math.exp(logs[i])));
  return [...sums].filter(([, p]) => p > 0).sort((a, b) => b[1] - a[1]);
}

// Numbers between 0 and 1 that a seed, which is any text, fixes: a counter through MurmurHash3's mixer.
function generator(seed) {
  const mix = (x) => {
    x = Math.imul(x ^ (x >>> 16), 0x85ebca6b);
    x = Math.imul(x ^ (x >>> 13), 0xc2b2ae35);
    return (x ^ (x >>> 16)) >>> 0;
  };
  let counter = [...seed].reduce((hash, one) => mix(hash + one.codePointAt(0)), 0);
  return () => (mix(counter = (counter + 0x9e3779b9) >>> 0) + 0.5) / 2 ** 32;
}

// The largest of log + temperature · Gumbel noise is a draw from softmax(log / temperature).
function draw(options, temperature, random) {
  const noise = () => -Math.log(-Math.log(random()));
  const scores = options.map(({ log }) => log + temperature * noise());
  return options[scores.indexOf(largest(scores))];
}
