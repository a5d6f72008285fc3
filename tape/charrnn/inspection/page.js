// The text, the bars under it, and what the reader can do.

const isBreak = (at) => texts[at] === "\n" || (facts.lines && texts[at] === "\u2028");

// What stands for a place in the text. What has no shape of its own gets a faint mark.
function glyphAt(at) {
  if (!depths[at]) return isLabel(at) ? [symbolAt(at), "label"] : ["▸", "mark"];
  if (isBreak(at)) return [facts.lines && texts[at] === "\n" ? "∎" : "↵", "mark"];
  if (!texts[at]) return ["·", "mark"];
  return isUnseen(texts[at]) && !" \t".includes(texts[at]) ? ["▯", "mark"] : [texts[at], ""];
}

const spans = places.map((at) => {
  const [glyph, kind] = glyphAt(at);
  return Object.assign(element(kind === "label" ? "bdi" : "span", kind, glyph), { place: at });
});
for (const at of places) {
  if (!at || isBreak(at - 1)) byId("text").append(Object.assign(element("div", "line"), { dir: "auto" }));
  byId("text").lastChild.append(spans[at]);
}

const colour = (tint) => `rgb(var(${tint < 0 ? "--down" : "--up"}) / ${Math.abs(tint).toFixed(2)})`;

function draw() {
  const view = VIEWS[state.view], at = state.hovered ?? state.chosen, tints = view.tints(at);
  const marked = state.view === "units" && state.feature.marks ? state.feature.values : [];
  spans.forEach((span, other) => {
    const wanted = tints[other] ? colour((view.shade ?? Number)(tints[other])) : "";
    if (span.colour !== wanted) span.style.backgroundColor = span.colour = wanted;
    span.classList.toggle("beyond", tints[other] === null && other !== at);
    span.classList.toggle("marked", marked[other] > 0);
    span.classList.toggle("current", other === at);
  });
  const [low, high, hasSign] = view.key(at);
  document.body.className = `${state.view}${hasSign ? " signed" : ""}`;
  byId("low").textContent = low;
  byId("high").textContent = high;
  byId("caption").textContent = view.caption();
  drawStrip(at, tints, hasSign);
  tellPrediction(at);
  view.tell(at);
}

// The same numbers as heights, for as many places up to the current one as there is room for.
const strip = byId("strip"), COLUMN = 11; // pixels that a character takes in the strip
let stripWidth = 0;

function drawStrip(at, tints, hasSign) {
  const columns = [];
  for (let other = at, room = stripWidth; other >= 0; other--) {
    const [glyph, kind] = glyphAt(other), width = Math.max(COLUMN, 8 * Math.min([...glyph].length, 12) + 3);
    if ((room -= width) < 0) break;
    const tint = tints[other] ?? 0, bar = element("i", tint < 0 ? "down" : "");
    bar.style.height = `${Math.abs(tint) * (hasSign ? 50 : 100)}%`;
    const column = element("div", other === at ? "current" : "", element("b", "", bar), element("span", kind, glyph));
    column.style.width = `${width}px`;
    columns.unshift(column);
  }
  strip.replaceChildren(...columns);
}

function reveal() {
  const box = byId("text"), frame = box.getBoundingClientRect();
  const { top, bottom } = spans[state.chosen].getBoundingClientRect();
  if (top < frame.top || bottom > frame.bottom) box.scrollTop += top - frame.top - 0.6 * frame.height;
}

function choose(at) {
  Object.assign(state, { chosen: Math.max(0, Math.min(N - 1, at)), hovered: null });
  draw();
  reveal();
  const detail = { gradient: "sources", units: "value" }[state.view];
  byId("spoken").textContent = [nameAt(state.chosen).textContent, byId("verdict").textContent,
    detail ? byId(detail).innerText : ""].join(" ");
}

function showView(name) {
  state.view = name;
  for (const view in VIEWS) byId(`${view}-panel`).hidden = view !== name;
  if (name !== "units" || state.feature) return draw();
  // Begin with the feature that some unit follows best, among those with enough examples.
  const best = Object.entries(FEATURES).map(([feature, make]) => {
    const values = make(), [found] = stretchesOf(values) < 10 ? [] : followers(values, 1);
    return { feature, r: Math.abs(found?.r ?? 0) + (feature === "line" ? 1e-6 : 0) };
  }).sort((a, b) => b.r - a.r)[0];
  byId("feature").value = best.feature;
  findUnits();
}

// The nearest place in the row of text above (−1) or below (1).
function inNextRow(direction) {
  const box = (at) => spans[at].getBoundingClientRect(), from = box(state.chosen);
  const rowsApart = (a, b) => Math.abs(a.top - b.top) > from.height / 2;
  let best = state.chosen, row = null;
  for (let at = best + direction; spans[at]; at += direction) {
    const here = box(at);
    if (!rowsApart(here, from)) continue;
    if (row && rowsApart(here, row)) break;
    if (!row || Math.abs(here.left - from.left) < Math.abs(box(best).left - from.left)) best = at;
    row ??= here;
  }
  return best;
}

const forward = () => (getComputedStyle(spans[state.chosen]).direction === "rtl" ? -1 : 1);
const MOVES = {
  ArrowLeft: () => state.chosen - forward(), ArrowRight: () => state.chosen + forward(),
  ArrowUp: () => inNextRow(-1), ArrowDown: () => inNextRow(1), Home: () => 0, End: () => N - 1,
};
byId("text").onkeydown = (event) => {
  if (!MOVES[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  choose(MOVES[event.key]());
};
byId("text").onclick = ({ target }) => target.place !== undefined && choose(target.place);

function hover(at) {
  if (at === state.hovered) return;
  state.hovered = at;
  draw();
}
byId("text").onpointermove = ({ target, pointerType }) => pointerType === "mouse" && hover(target.place ?? null);
byId("text").onpointerleave = () => hover(null);
byId("views").onchange = ({ target }) => showView(target.value);
byId("feature").onchange = byId("pattern").oninput = byId("regular").onchange = findUnits;
byId("layer").onchange = byId("kind").onchange = byId("index").oninput = () => {
  if (!byId("index").validity.valid) return;
  showUnit(unitOf(...["layer", "kind", "index"].map((id) => Number(byId(id).value))));
};
byId("index").onblur = () => showUnit(state.unit);
new ResizeObserver(([{ contentRect }]) => {
  stripWidth = contentRect.width;
  draw();
}).observe(strip);

function describe() {
  const unit = facts.bytes ? "byte" : "character", loss = sum(surprise) / characters;
  const items = facts.lines ? `${counted(N - predicted.length, "item")}, ` : "";
  byId("about").append(
    `${facts.cell.toUpperCase()} ${facts.layers}×${facts.hidden} on `, element("bdi", "", facts.name),
    ` · ${items}${counted(characters, unit)} · loss ${signed(loss, 3)} nats per ${unit}`);
  const notes = [];
  if (characters + facts.skipped < facts.total) {
    notes.push(`The text is cut to ${characters.toLocaleString("en")} of its ${counted(facts.total, unit)}`
      + (facts.squeezed ? ", which is all that fits in 10 MB for so large a model." : "."));
  }
  if (facts.skipped) notes.push(`Passed over ${counted(facts.skipped, unit)} that the model does not know.`);
  byId("notes").textContent = notes.join(" ");
  const figures = { noun, reach: counted(facts.reach, noun), levels: 2 ** BITS };
  for (const slot of document.querySelectorAll("[data-figure]")) slot.textContent = figures[slot.dataset.figure];
}

describe();
byId("layer").append(...Array.from({ length: facts.layers }, (_, i) => new Option(i + 1, i)));
byId("kind").append(...facts.kinds.map((kind, i) => new Option(kind, i)));
byId("index").max = facts.hidden - 1;
const farReaching = standingOut((at) => chanceAt(at) * farSource(at).weight, LISTED, symbolAt);
listPlaces("far", farReaching, (at) => `${farSource(at).distance} back`);
listPlaces("surprises", standingOut(bitsAt, 2 * LISTED), (at) => `${signed(bitsAt(at), 1)} bits`);
state.chosen = farReaching[0];
showView("gradient");
requestAnimationFrame(() => requestAnimationFrame(reveal));
