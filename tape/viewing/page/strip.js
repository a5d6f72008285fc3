// The size of the gradient at each step, as bars on a log scale. The reader chooses whose.

const MOST_STOPS = 24; // bars in a row that stand apart, and that Tab stops at
let bars = [];

// Like tensors, one for each step; and each input of a fused recurrent layer, by its first axis.
const curves = [
  ...facts.sequences.map(([id, norms]) => ({
    name: tensors[id].label, about: "input of a fused layer, at each step", isShown: true,
    steps: norms.map((size, t) => ({ x: tensors[id], label: `${tensors[id].label}[${t}]`, size })),
  })),
  ...facts.curves.map((curve) => ({
    ...curve,
    steps: curve.tensors.map((id) => tensors[id]).filter((x) => x.grad || x.maker)
      .map((x) => ({ x, label: x.label, size: x.grad ? magnitude(x, x.grad) : x.shares.length ? "?" : "0" })),
  })),
].filter(({ steps }) => steps.length > 1 && steps.some(({ x }) => x.grad));

const curveOf = (tensor) => curves.find(({ steps }) => steps.some(({ x }) => x === tensor));

function drawCurve({ name, about, steps }) {
  const logs = steps.map(({ size }) => Math.log10(Math.abs(parsed(size))));
  const finite = logs.filter(Number.isFinite), isDense = steps.length > MOST_STOPS;
  const high = Math.max(...finite), low = Math.min(high - 1, ...finite) - 0.2;
  const row = element("div", isDense ? "bars dense" : "bars");
  steps.forEach(({ x, label, size }, at) => {
    const bar = element("span", ""), node = row.appendChild(button("bar", () => choose(x), bar));
    const isBroken = size !== "?" && !Number.isFinite(parsed(size));
    const part = isBroken ? 1 : (logs[at] - low) / (high - low);
    bar.style.height = `${100 * Math.max(0, part || 0)}%`;
    if (isBroken) bar.style.background = `rgb(${NOT_FINITE})`;
    node.title = node.ariaLabel = `${label}: ${size}`;
    if (isDense && at) node.tabIndex = -1;
    bars.push({ x, node, isWhole: label === x.label });
  });
  row.onkeydown = (event) => { // up and down, since left and right step through the tape
    const next = event.target[{ ArrowUp: "nextSibling", ArrowDown: "previousSibling" }[event.key]];
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.click();
  };
  const ends = [steps[0], steps.at(-1)].map(({ label, size }) => {
    const when = label.startsWith(name) && /^[@[]/.test(label.slice(name.length)) ? label.slice(name.length) : label;
    return element("span", "", element("span", "name", when), element("b", "grad", rounded(size)));
  });
  const title = element("h3", "", element("b", "", name), " ", element("small", "", about));
  return element("div", "curve", title, row, element("div", "ends", ...ends));
}

// Draws the curve that the reader has picked, if any, above those that are always shown.
function follow(picked) {
  const shown = curves.filter((curve) => curve.isShown && curve !== picked);
  bars = [];
  byId("curves").replaceChildren(
    ...[...(picked ? [picked] : []), ...shown].map(drawCurve),
    ...facts.doubts.map((doubt) => element("p", "doubt", doubt)));
  byId("curves").scrollTo(0, 0);
  byId("follow").selectedIndex = curves.indexOf(picked) + 1;
  paintStrip();
}

function buildStrip() {
  byId("strip").hidden = !curves.length;
  byId("follow").append(new Option(`Follow ${curves.some((curve) => curve.isShown) ? "another" : "a"} tensor…`));
  for (const { name, about } of curves) byId("follow").append(new Option(`${name}: ${about}`));
  follow(null);
}

function paintStrip() {
  for (const { x, node, isWhole } of bars) {
    node.classList.toggle("faint", gradientNow(x)?.partial ?? true);
    node.classList.toggle("chosen", isWhole && x === view.chosen);
  }
}
