// The size of the gradient at each time step, as bars on a log scale.

const MOST_STOPS = 24; // bars in a row that stand apart, and that Tab stops at
const bars = [];

// A row for each state that a loop hands on, and for each input of a fused recurrent layer.
function stripRows() {
  const states = facts.states.map(({ name, tensors: ids }) => ({
    name,
    steps: ids.map((id, time) => ({ x: tensors[id], when: `@${time}` }))
      .filter(({ x }) => x?.grad)
      .map(({ x, when }) => ({ x, when, label: x.label, norm: x.grad.norm })),
  }));
  const inputs = facts.sequences.map(([id, norms]) => {
    const x = tensors[id];
    const steps = norms.map((norm, t) => ({ x, when: `[${t}]`, label: `${x.label}[${t}]`, norm }));
    return { name: x.label, steps };
  });
  return [...states, ...inputs].filter(({ steps }) => steps.length > 1);
}

function buildStrip() {
  for (const { name, steps } of stripRows()) {
    const logs = steps.map(({ norm }) => Math.log10(parsed(norm)));
    const finite = logs.filter(Number.isFinite), isDense = steps.length > MOST_STOPS;
    const high = Math.max(...finite), low = Math.min(high - 1, ...finite) - 0.2;
    const row = element("div", isDense ? "bars dense" : "bars");
    steps.forEach(({ x, label, norm }, at) => {
      const bar = element("span", ""), node = row.appendChild(button("bar", () => choose(x), bar));
      const isBroken = !Number.isFinite(parsed(norm));
      const part = isBroken ? 1 : (logs[at] - low) / (high - low);
      bar.style.height = `${100 * Math.max(0, part || 0)}%`;
      if (isBroken) bar.style.background = `rgb(${NOT_FINITE})`;
      node.title = node.ariaLabel = `${label}: ${norm}`;
      if (isDense) node.tabIndex = -1;
      bars.push({ x, node, isWhole: label === x.label });
    });
    const [first, last] = [steps[0], steps.at(-1)].map(({ when, norm }) =>
      element("span", "", `${when} `, element("b", "grad", rounded(norm))));
    row.append(element("b", "name", name));
    byId("strip").append(row, element("div", "ends", first, last));
  }
  const scale = element("small", "", "finished norm, log scale");
  if (bars.length) byId("strip").prepend(element("h2", "", "Gradient by time step ", scale));
}

function paintStrip() {
  for (const { x, node, isWhole } of bars) {
    node.classList.toggle("faint", gradientNow(x)?.partial ?? true);
    node.classList.toggle("chosen", isWhole && x === view.chosen);
  }
}
