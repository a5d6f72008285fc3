// Shows one step of the tape at a time. Users' names reach the page only as text nodes.

const byId = (id) => document.getElementById(id);
const facts = JSON.parse(byId("facts").textContent);
const { boxes, tensors } = facts;
const layout = layOut(boxes, tensors);
const steps = [
  { phase: "start", box: null, changes: [] },
  ...boxes.flatMap((box, index) =>
    box.kind === "op" ? [{ phase: "forward", box: index, changes: [] }] : []),
  ...facts.backward.map((step) => ({ phase: "backward", ...step })),
];
let now = 0, picked = null, scale = 1;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// What is known after the current step. A gradient is null where its partial sum is not known.
function state() {
  const step = steps[now], grads = new Map();
  for (const earlier of steps.slice(0, now + 1)) {
    for (const change of earlier.changes) grads.set(change.tensor, change.total);
  }
  const newest = { start: -1, forward: step.box, backward: Infinity }[step.phase];
  const computed = (index) => boxes[index].kind !== "op" || index <= newest;
  const changes = new Map(step.changes.map((change) => [change.tensor, change]));
  return { step, grads, computed, changes };
}

function line(className, left, right) {
  return element("div", `line ${className}`, element("span", "", left), element("span", "", right));
}

function brief(className, word, tensor, array) {
  const shown = array ? (array.size === 1 ? array.cells[0][0] : array.norm) : "";
  const name = tensor.value.size === 1 ? word : `|${word}|`;
  return line(className, name, array === null ? "?" : shown);
}

function drawBox(box, index, { step, grads, computed, changes }) {
  const first = tensors[box.outputs[0]], several = box.outputs.length > 1;
  const title = box.kind === "op"
    ? line("title", box.title, several ? "" : first.label)
    : line("title", first.label, first.number ? "" : box.kind.replace("constant", "const"));
  const parts = box.outputs.filter((id) => !tensors[id].number).map((id) => {
    const tensor = tensors[id], isNew = step.phase === "forward" && step.box === index;
    const value = computed(index) ? tensor.value : undefined;
    const lines = [brief(isNew ? "value changed" : "value", "val", tensor, value)];
    if (several) lines.unshift(line("", tensor.label, ""));
    if (!tensor.constant) {
      lines.push(brief(changes.has(id) ? "grad changed" : "grad", "grad", tensor, grads.get(id)));
    }
    return element("div", "tensor", ...lines);
  });
  const node = nodes[index];
  node.replaceChildren(title, ...parts);
  node.classList.toggle("ahead", !computed(index));
  node.classList.toggle("current", step.box === index);
  node.classList.toggle("picked", picked === index);
}

function grid(className, caption, array) {
  const rows = (array ? array.cells : [[array === null ? "?" : "0"]]).map((row) =>
    element("tr", "", ...row.map((cell) => element("td", "", cell))));
  const count = array ? array.cells.flat().length : 0;
  if (array && count < array.size) caption += `: ${count} of ${array.size}, norm ${array.norm}`;
  return element("div", className, element("small", "", caption), element("table", "", ...rows));
}

function card(id, role, { step, grads, changes }, hasValue = true) {
  const tensor = tensors[id], change = changes.get(id), arrays = [];
  if (hasValue) arrays.push(grid("value", "value", tensor.value));
  if (step.phase === "backward" && !tensor.constant) {
    if (change?.added) arrays.push(grid("grad", "added", change.added));
    arrays.push(grid(change ? "grad changed" : "grad", "gradient", grads.get(id)));
  }
  const heading = element("h2", "", tensor.label, element("small", "", `${role}, ${tensor.shape}`));
  return element("div", "card", heading, element("div", "arrays", ...arrays));
}

function spelled(box) {
  const labels = (ids) => ids.map((id) => tensors[id].label).join(", ");
  const results = labels(box.outputs);
  return box.kind === "op" ? `${results} = ${box.title}(${labels(box.inputs)})` : results;
}

// The heading, words, source and cards under the drawing.
function story(known) {
  const { step, computed } = known, index = picked ?? step.box, box = boxes[index];
  if (box) {
    const rule = facts.rules[box.rule] ?? {}, backward = step.phase === "backward";
    const role = box.kind === "op" ? "result" : box.kind;
    const results = box.outputs.map((id) => card(id, role, known, computed(index)));
    const inputs = picked === null ? [...new Set(box.inputs)] : [];
    const operands = inputs.map((id) => card(id, "input", known));
    const skipped = picked === null && backward && !step.ran;
    return {
      heading: spelled(box),
      words: skipped ? "No gradient came this way, so this closure does not run." : rule.words,
      source: backward && !skipped ? rule.source : "",
      cards: backward ? [...results, ...operands] : [...operands, ...results],
    };
  }
  if (step.phase === "backward") {
    return {
      heading: `from ${facts.output}`,
      words: facts.whole
        ? "The output gets its own gradient. Then the closures run, last to first: each takes " +
          "the gradient of its result, dy, and adds to the gradients of its inputs."
        : "The closures of the later entries, which are not drawn, have run.",
      cards: step.changes.map((change) => card(change.tensor, "reached", known)),
    };
  }
  const given = boxes.filter((one) => one.kind !== "op" && !tensors[one.outputs[0]].number);
  return {
    heading: boxes.length ? "Before the first op" : "The tape is empty",
    words: "Step with the buttons or the arrow keys: forward through the ops, and then backward " +
      "through their closures. Click a box to see its numbers. |val| and |grad| are norms.",
    cards: given.map((one) => card(one.outputs[0], one.kind, known)),
  };
}

function draw() {
  const known = state(), { step } = known, told = story(known);
  document.body.className = step.phase;
  boxes.forEach((box, index) => drawBox(box, index, known));
  layout.arrows.forEach(({ target }, index) => {
    paths[index].classList.toggle("ahead", !known.computed(target));
    paths[index].classList.toggle("current", step.box === target);
    if (step.box === target) byId("arrows").append(paths[index]); // on top of a shared lane
  });
  byId("phase").textContent = picked === null ? step.phase : "picked";
  for (const id of ["heading", "words", "source"]) byId(id).textContent = told[id] ?? "";
  byId("cards").replaceChildren(...told.cards);
  byId("counter").textContent = `step ${now} of ${steps.length - 1}`;
  byId("slider").value = now;
  byId("first").disabled = byId("previous").disabled = now === 0;
  byId("last").disabled = byId("next").disabled = now === steps.length - 1;
}

function go(target) {
  now = Math.max(0, Math.min(steps.length - 1, target));
  picked = null;
  draw();
  const place = layout.places[steps[now].box ?? (now ? boxes.length - 1 : 0)], view = byId("view");
  if (!place) return;
  view.scrollLeft = (place.x + BOX_WIDTH / 2) * scale - view.clientWidth / 2;
  view.scrollTop = (place.y + place.height / 2) * scale - view.clientHeight / 2;
}

// Fits the drawing to the window, but scrolls rather than shrink it past reading.
function fit() {
  const view = byId("view");
  const across = view.offsetWidth / layout.width, down = (view.offsetHeight - 18) / layout.height;
  scale = Math.max(0.8, Math.min(1.5, across < 0.8 ? 1 : across, down));
  const resize = (node, factor) => {
    node.style.width = `${Math.floor(layout.width * factor)}px`;
    node.style.height = `${Math.floor(layout.height * factor)}px`;
  };
  resize(byId("frame"), scale);
  resize(byId("canvas"), 1);
  byId("canvas").style.transform = `scale(${scale})`;
}

const nodes = layout.places.map(({ x, y, height }, index) => {
  const node = element("div", `box ${boxes[index].kind}`);
  node.style.cssText = `left:${x}px;top:${y}px;width:${BOX_WIDTH}px;height:${height}px`;
  node.title = spelled(boxes[index]);
  node.onclick = () => ((picked = picked === index ? null : index), draw());
  return byId("canvas").appendChild(node);
});
const paths = layout.arrows.map(({ path }) => {
  const made = document.createElementNS(byId("arrows").namespaceURI, "path");
  made.setAttribute("d", path);
  return byId("arrows").appendChild(made);
});
byId("notes").append(...facts.notes.map((note) => element("p", "", note)));

const moves = {
  first: () => go(0), previous: () => go(now - 1), next: () => go(now + 1), last: () => go(Infinity),
};
const keys = {
  Home: "first", ArrowLeft: "previous", PageUp: "previous",
  End: "last", ArrowRight: "next", PageDown: "next", // a presenter's remote sends the page keys
};
for (const [id, move] of Object.entries(moves)) byId(id).onclick = move;
addEventListener("keydown", (event) => {
  if (!(event.key in keys) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  moves[keys[event.key]]();
});
byId("slider").max = steps.length - 1;
byId("slider").oninput = (event) => go(Number(event.target.value));
addEventListener("resize", fit);

const goToLink = () => go(parseInt(location.hash.slice(1), 10) || 0); // page.html#7 opens at step 7
addEventListener("hashchange", goToLink);
fit();
goToLink();
