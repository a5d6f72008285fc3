// The three ways to colour the text. Given the place that is looked at, each view has
//   tints   a number from −1 to 1 for each place, or null where it has nothing to say
//   key     the two ends of its scale of colours, and whether that takes in negative numbers
//   caption what the colours mean
//   shade   if it has one, what turns a tint into the strength of its colour
//   tell    which fills its part of the side panel

const LISTED = 5;
const state = { view: "gradient", chosen: 0, hovered: null, unit: null, values: [], feature: null };

const bitsAt = (at) => surprise[at] / Math.LN2;
const signed = (x, digits) => x.toFixed(digits).replace(/^-(?=[0.]*$)/, "").replace("-", "−");
const brief = (x) => String(Number(x.toPrecision(2))).replace("-", "−");
const nameAt = (at) => (depths[at] ? shown(symbolAt(at))
  : element("span", "keycap", isLabel(at) ? symbolAt(at) : "start"));

function nameOfUnit(unit) {
  const { layer, kind, index } = partsOf(unit);
  return `${facts.layers > 1 ? `layer ${layer + 1}, ` : ""}${facts.kinds[kind]} ${index}`;
}

// A place with the few symbols that lead to it.
function inContext(at, length) {
  const before = texts.slice(at - depths[at], at).join("").replace(/[\n\u2028]/g, "↵");
  const kept = [...before].slice(-length).map((one) => (one !== " " && isUnseen(one) ? "·" : one));
  return element("span", "context", element("bdi", "", kept.join("")), element("mark", "", nameAt(at)));
}

function barRow(label, part, figure, className = "") {
  const fill = element("span", "fill");
  fill.style.width = `${100 * part}%`;
  return element("li", `row ${className}`,
    element("span", "symbol", ...label), element("span", "track", fill), element("span", "figure", figure));
}

function listPlaces(id, found, figure) {
  byId(id).replaceChildren(...found.map((at) => element("li", "",
    button("pick", () => choose(at), inContext(at, 18), element("span", "figure", figure(at))))));
}

function tellPrediction(at) {
  byId("chosen").replaceChildren(inContext(at, 20));
  const rows = depths[at] ? expectedAt(at) : [];
  if (rows.length && !rows.some(({ id }) => id === ids[at])) {
    rows[rows.length - 1] = { id: ids[at], chance: chanceAt(at) };
  }
  byId("verdict").textContent = depths[at]
    ? `Choice no. ${ranks[at] + 1} came. Surprise: ${signed(bitsAt(at), 1)} bits.`
    : "This is shown first, and is not predicted.";
  byId("expected").replaceChildren(...rows.map(({ id, chance }) => barRow(
    [shown(facts.symbols[id]), id === ids[at] ? element("small", "", " came") : ""],
    chance, percent(chance), id === ids[at] ? "came" : "")));
}

const MOST_BITS = 8;
const isGate = (unit) => facts.kinds[partsOf(unit).kind].endsWith("gate");
const scaleOf = (unit) => (isGate(unit) ? 1 : Math.max(-lows[unit], highs[unit]) || 1);

const VIEWS = {
  gradient: {
    tints(at) {
      const shares = sharesAt(at), top = Math.max(...shares) || 1;
      return places.map((other) => (shares[at - other - 1] === undefined ? null : shares[at - other - 1] / top));
    },
    shade: Math.sqrt, // or a small share from far back could not be seen
    key: (at) => ["0", percent(Math.max(0, ...sharesAt(at))), false],
    caption: () => `Choose a ${noun}. The colour shows which earlier ones its prediction rests on.`,
    tell(at) {
      const shares = sharesAt(at), top = Math.max(...shares);
      const order = [...shares.keys()].filter((i) => shares[i]).sort((a, b) => shares[b] - shares[a]);
      byId("sources").replaceChildren(...order.slice(0, LISTED).map((i) => barRow(
        [nameAt(at - i - 1), element("small", "", ` ${i + 1} back`)], shares[i] / top, percent(shares[i]))));
      byId("horizon").textContent = !depths[at] ? "Nothing comes before it."
        : !top ? "The gradient is zero."
        : depths[at] <= facts.reach ? "The gradient is followed back to the start."
        : `Followed ${facts.reach} back, where the share is ${percent(shares.at(-1))}.`;
    },
  },
  surprise: {
    tints: () => places.map((at) => (depths[at] ? Math.min(1, bitsAt(at) / MOST_BITS) : null)),
    key: () => ["0", `${MOST_BITS}+ bits`, false],
    caption: () => `The stronger the colour, the less the network expected that ${noun}.`,
    tell() {},
  },
  units: {
    tints: () => state.values.map((value) => value / scaleOf(state.unit)),
    key() {
      const scale = scaleOf(state.unit), hasSign = lows[state.unit] < 0;
      return [hasSign ? brief(-scale) : "0", brief(scale), hasSign];
    },
    caption: () => `The value of ${nameOfUnit(state.unit)} as each ${noun} is read.`
      + (state.feature?.marks ? ` ${state.feature.marks}` : ""),
    tell(at) {
      const error = stepOf(state.unit) / 2;
      const digits = Math.min(6, Math.max(0, Math.ceil(-Math.log10(error || 1e-3))));
      byId("value").replaceChildren(`At the marked ${noun} it is `,
        element("b", "", signed(state.values[at], digits)), error ? ` ± ${brief(error)}` : "");
    },
  },
};

const MARKS = {
  quotes: "Quotations are underlined.",
  brackets: "What is in brackets is underlined.",
  pattern: "Matches are underlined.",
};

// List the units that follow the feature that is asked for, and show the best.
function findUnits() {
  const name = byId("feature").value, pattern = byId("pattern").value;
  byId("typing").hidden = name !== "pattern";
  let values = places.map(() => 0), remark = "";
  try {
    if (name !== "pattern") values = FEATURES[name]();
    else if (pattern) values = typed(pattern, byId("regular").checked);
    else remark = "Type what to look for.";
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
    remark = error.message;
  }
  const found = followers(values, LISTED), stretches = stretchesOf(values);
  if (!stretches) remark ||= "The text has none.";
  else if (!found.length) remark = "It is the same all through the text.";
  else {
    remark = `The best of ${counted(UNITS, "unit")}, by correlation.`;
    if (stretches < 10) remark += ` With only ${counted(stretches, "example")}, that may be chance.`;
  }
  byId("remark").textContent = remark;
  byId("followers").replaceChildren(...found.map(({ unit, r }) => {
    const pick = button("pick", () => showUnit(unit), nameOfUnit(unit), element("span", "figure", signed(r, 2)));
    return element("li", "", Object.assign(pick, { value: unit }));
  }));
  state.feature = { values, marks: stretches ? MARKS[name] : undefined };
  showUnit(found[0]?.unit ?? state.unit ?? 0);
}

function showUnit(unit) {
  Object.assign(state, { unit, values: valuesOf(unit) });
  for (const [id, value] of Object.entries(partsOf(unit))) {
    if (byId(id).value !== String(value)) byId(id).value = value;
  }
  for (const pick of byId("followers").querySelectorAll("button")) {
    pick.setAttribute("aria-pressed", Number(pick.value) === unit);
  }
  draw();
}
