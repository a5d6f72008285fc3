// What the reader can do: step, choose, fold, zoom and search. The address follows.

let visited = []; // the groups that were opened only to show something, and fold again after it
let built = null; // the tensor that was chosen when the boxes were made

function show(target, isRefolded = false) {
  const hasBox = (x) => !x || x.maker; // a chosen parameter may get a box that it otherwise lacks
  const isDrawn = hasBox(built) && hasBox(view.chosen) && isListed(view.chosen);
  if (isRefolded || (built !== view.chosen && !isDrawn)) {
    build();
    built = view.chosen;
    if (isRefolded) zoomToRead();
  }
  document.body.className = view.chosen || view.now >= TURN ? "backward" : "";
  paint();
  paintStrip();
  tell();
  reveal(target);
  drawOverview();
  byId("counter").textContent = `${view.now} / ${LAST}`;
  byId("slider").value = view.now;
  try {
    history.replaceState(null, "", `#${view.now}${view.chosen ? `/${view.chosen.index}` : ""}`);
  } catch {
    // A page inside a notebook has no address.
  }
}

const isListed = (x) => !x || drawing.rows.some(({ tensor }) => tensor === x);

// Opens these groups in place of those visited before, and says whether that changed anything.
function visit(wanted) {
  const left = visited.filter((group) => !wanted.includes(group));
  const entered = wanted.filter((group) => !view.open.has(group));
  left.forEach((group) => view.open.delete(group));
  entered.forEach((group) => view.open.add(group));
  visited = [...visited.filter((group) => wanted.includes(group)), ...entered];
  return left.length + entered.length > 0;
}

function go(step) {
  Object.assign(view, { now: Math.max(0, Math.min(LAST, step)), chosen: null });
  const op = opAt(view.now), end = tree.children.at(-1);
  const last = view.open.has(end) ? ops.at(-1) : end;
  show(op ?? (view.now ? last : null), visit(op ? ancestors(op) : []));
  if (!view.now) lookAt(0, drawing.height / 2);
}

function choose(x, travel = true) {
  view.chosen = x;
  const hiding = x?.maker ? ancestors(x.maker).filter((group) => !group.outputs.includes(x)) : [];
  show(x, travel && visit(hiding));
}

function toggle(group) {
  if (!view.open.delete(group)) [...ancestors(group), group].forEach((one) => view.open.add(one));
  visited = [];
  show(group, true);
  group.handle.focus({ preventScroll: true });
}

function listInFull(item) {
  if (!view.inFull.delete(item)) view.inFull.add(item);
  show(item, true);
  item.more.focus();
}

function foldAll() {
  const unfold = groups.some((group) => !view.open.has(group));
  view.open = new Set([tree, ...(unfold ? groups : [])]);
  visited = [];
  show(view.chosen ?? opAt(view.now), true);
}

function search() {
  const query = byId("search").value.trim().toLowerCase();
  const found = [
    ...tensors.filter((x) => x.kind !== "number").map((x) => ({
      name: x.label, remark: x.maker ? `${x.maker.name} ${placeOf(x.maker)}` : x.kind, open: () => choose(x),
    })),
    ...groups.map((group) => ({
      name: group.title, remark: `${group.detail} ${placeOf(group)}`,
      open: () => (view.open.delete(group), toggle(group)),
    })),
  ];
  const rank = ({ name, remark }) => {
    const text = name.toLowerCase();
    return [text === query, text.startsWith(query), `${text} ${remark.toLowerCase()}`.includes(query)].indexOf(true);
  };
  const matches = query ? found.filter((one) => rank(one) >= 0).sort((a, b) => rank(a) - rank(b)) : [];
  const rows = matches.slice(0, 30).map(({ name, remark, open }) => button("", () => {
    closeSearch();
    open();
  }, name, " ", element("small", "", remark)));
  const rest = matches.length ? `and ${matches.length - 30} more` : "Nothing has that name";
  if (query && (!rows.length || matches.length > 30)) rows.push(element("small", "", rest));
  byId("matches").replaceChildren(...rows);
}

function closeSearch() {
  byId("search").value = "";
  byId("matches").replaceChildren();
  byId("panel").focus({ preventScroll: true });
}

function searchKey(event) {
  const stops = [byId("search"), ...byId("matches").querySelectorAll("button")];
  const at = stops.indexOf(event.target), move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  event.stopPropagation();
  if (move) stops[at + move]?.focus();
  else if (event.key === "Enter") stops[at || 1]?.click();
  else if (event.key === "Escape") closeSearch();
  else return;
  event.preventDefault();
}

const actions = {
  first: () => go(0), previous: () => go(view.now - 1), next: () => go(view.now + 1), turn: () => go(TURN),
  smaller: () => zoom(drawing.scale / 1.3), larger: () => zoom(drawing.scale * 1.3),
  fit: () => zoom(fitting()), fold: foldAll,
};
const keys = {
  ArrowLeft: actions.previous, ArrowRight: actions.next,
  PageUp: actions.previous, PageDown: actions.next, // as a presenter's remote sends them
  Home: actions.first, End: () => go(LAST), b: actions.turn, f: actions.fold,
  "-": actions.smaller, "+": actions.larger, "=": actions.larger, 0: actions.fit,
  Escape: () => choose(null, false), "/": () => byId("search").focus(),
};
for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
addEventListener("keydown", (event) => {
  const action = keys[event.key] ?? keys[event.key.toLowerCase()];
  if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.target.matches?.("select") && event.key !== "Escape") return; // which has keys of its own
  event.preventDefault();
  action();
});
byId("slider").max = LAST;
byId("slider").oninput = (event) => go(Number(event.target.value));
byId("follow").onchange = (event) => follow(curves[event.target.selectedIndex - 1]);
byId("search").oninput = search;
byId("finder").onkeydown = searchKey;
byId("view").onscroll = followView;
byId("view").addEventListener("wheel", (event) => {
  if (!event.ctrlKey) return; // which a pinch on a touchpad sets too
  event.preventDefault();
  zoom(drawing.scale * Math.exp(-event.deltaY / 300));
}, { passive: false });
byId("view").onpointermove = ({ buttons, pointerType, movementX, movementY }) => {
  if (buttons === 1 && pointerType === "mouse") byId("view").scrollBy(-movementX, -movementY);
};
byId("overview").onpointerdown = byId("overview").onpointermove = ({ buttons, offsetX, offsetY, target }) => {
  if (buttons) lookAt((offsetX / target.clientWidth) * drawing.width, (offsetY / target.clientHeight) * drawing.height);
};
addEventListener("resize", () => (zoomToRead(), tell()));

// page.html#7 opens at step 7, and page.html#7/3 with the fourth tensor chosen.
function followAddress() {
  const [step, chosen] = location.hash.slice(1).split("/").map((text) => parseInt(text, 10));
  go(step || 0);
  if (tensors[chosen]) choose(tensors[chosen]);
}
addEventListener("hashchange", followAddress);

// A short tape starts unfolded, and so does a module that is most of the tape.
for (const group of groups) {
  const isMost = !group.step && group.ops.length > 0.6 * ops.length;
  if (ops.length <= 8 || isMost) view.open.add(group);
}
byId("notes").append(...facts.notes.map((note) => element("p", "", note)));
byId("fold").hidden = !groups.length;
byId("turn").hidden = facts.output === null;
buildStrip();
build();
zoomToRead();
followAddress();
