// The graph, its zoom and its overview. `build` makes the boxes, and `paint` shows the step on them.

const SVG = "http://www.w3.org/2000/svg", MOST_ROWS = 5, READABLE = 0.85;
const drawing = { boxes: [], rows: [], arrows: [], width: 1, height: 1, scale: 1 };

const titleOf = (group) =>
  `${view.open.has(group) ? "▾" : "▸"} ${group.title}${group.detail ? ` · ${group.detail}` : ""}`;
const shortened = (text) => Math.min(26, [...text].length);

// The tensors that a box lists. An op whose one result goes by the op's name needs no title.
const isCut = (item) => item.outputs?.length > MOST_ROWS + 1;
const rowsOf = (item) => (item.outputs ?? [item])
  .filter((x, i) => i < MOST_ROWS || x === view.chosen || !isCut(item) || view.inFull.has(item));
const isNamedAfter = ({ name, outputs }) => outputs.length === 1 && outputs[0].label.startsWith(name);
const hasTitle = (item) => item.children || (item.outputs && !isNamedAfter(item));
const isStacked = (item) => !item.children && rowsOf(item).length === 1;

function measure(item) {
  const rows = rowsOf(item), stacked = isStacked(item);
  const title = item.children ? titleOf(item) : hasTitle(item) ? item.name : "";
  const letters = rows.map((x) =>
    (stacked ? Math.max(sizeOf(x.shape) === 1 ? 16 : 9, shortened(x.label)) : shortened(x.label) + 11));
  const hasNumbers = item.kind !== "constant" || sizeOf(item.shape) === 1;
  const top = title ? LINE : 0, size = stacked && hasNumbers ? 2 * LINE - 4 : LINE;
  return {
    width: 14 + LETTER * Math.max(shortened(title), ...letters),
    height: top + (rows.length + isCut(item)) * size,
    exits: new Map([
      ...(item.outputs ?? []).map((x) => [x, top + (rows.length + 0.5) * size]), // unless it has a row
      ...rows.map((x, index) => [x, top + (index + 0.5) * size]),
    ]),
  };
}

function drawBox(item) {
  const box = element("div", `box ${item.children ? "group" : item.kind ?? "op"}`);
  const isOpen = view.open.has(item);
  box.classList.toggle("open", isOpen);
  if (item.children) {
    item.handle = box.appendChild(button("title", () => toggle(item), titleOf(item)));
    item.handle.setAttribute("aria-expanded", isOpen);
    item.handle.title = `${titleOf(item).slice(2)}: ${counted(item.ops.length, "op")}`;
  } else if (hasTitle(item)) {
    box.append(button("title", () => choose(item.outputs[0]), item.name));
    box.firstChild.tabIndex = -1;
  }
  for (const tensor of isOpen ? [] : rowsOf(item)) {
    const numbers = [element("span", "value"), element("span", "grad")];
    const number = element("span", "number", ...numbers), name = element("span", "name", tensor.label);
    const pick = () => choose(view.chosen === tensor ? null : tensor, false);
    const node = box.appendChild(button(isStacked(item) ? "row stacked" : "row", pick, name, number));
    node.title = tensor.label;
    drawing.rows.push({ tensor, node, numbers, box, hasRoom: isStacked(item) });
  }
  if (isCut(item) && !isOpen) {
    const rest = view.inFull.has(item) ? "▴ fewer" : `▾ ${item.outputs.length - rowsOf(item).length} more`;
    item.more = box.appendChild(button("row more", () => listInFull(item), rest));
  }
  return box;
}

function build() {
  const layout = layOut(tree, measure), svg = document.createElementNS(SVG, "svg");
  const focused = drawing.rows.find(({ node }) => node === document.activeElement)?.tensor;
  Object.assign(drawing, { boxes: [], rows: [], arrows: [], width: layout.width, height: layout.height });
  (function place({ slots, arrows }, left, top) {
    for (const arrow of arrows) {
      const node = svg.appendChild(document.createElementNS(SVG, "path"));
      node.setAttribute("d", arrow.path);
      node.setAttribute("transform", `translate(${left} ${top})`);
      drawing.arrows.push({ ...arrow, node });
    }
    for (const slot of slots) {
      const { item, width, height } = slot, x = left + slot.x, y = top + slot.top, node = drawBox(item);
      node.style.cssText = `left:${x}px;top:${y}px;width:${width}px;height:${height}px`;
      drawing.boxes.push({ item, node, x, y, width, height });
      if (slot.slots) place(slot, x, y);
    }
  })(layout, 0, 0);
  const canvas = byId("canvas");
  canvas.replaceChildren(svg);
  for (const { node } of drawing.boxes) canvas.append(node);
  zoom(drawing.scale);
  drawing.rows.find(({ tensor }) => tensor === focused)?.node.focus({ preventScroll: true });
}

// A value and a gradient, each as a number or a norm. An array has room for only one of them.
function brief(tensor, hasRoom) {
  if (tensor.maker && !isComputed(tensor.maker)) return ["", ""];
  const size = (picture) => (picture ? rounded(magnitude(tensor, picture)) : "?");
  const grad = gradientNow(tensor), isScalar = sizeOf(tensor.shape) === 1;
  const showsValue = grad ? hasRoom && isScalar : isScalar || tensor.kind !== "constant";
  const sum = grad ? `∇${size(grad.picture)}${grad.partial ? "…" : ""}` : "";
  return [showsValue ? size(tensor.value) : "", sum];
}

function paint() {
  const current = view.chosen ? null : opAt(view.now), lit = view.chosen && pathsTo(view.chosen);
  for (const { item, node } of drawing.boxes) {
    const isLit = lit && (item.ops ?? [item]).some((x) => lit.has(x) || x === view.chosen.maker);
    node.classList.toggle("lit", Boolean(isLit));
    node.classList.toggle("faint", lit ? !isLit : Boolean(item.ops) && !isComputed(item.ops[0]));
    node.classList.toggle("current", Boolean(current && item.ops && holds(item, current)));
  }
  for (const { tensor, node, numbers, hasRoom } of drawing.rows) {
    brief(tensor, hasRoom).forEach((text, at) => {
      if (numbers[at].textContent !== text) numbers[at].textContent = text;
    });
    node.classList.toggle("chosen", tensor === view.chosen);
  }
  for (const { tensor, users, node } of drawing.arrows) {
    const isLit = lit ? lit.has(tensor) && users.some((op) => lit.has(op)) : users.includes(current);
    node.classList.toggle("lit", isLit);
    node.classList.toggle("faint", lit ? !isLit : !isComputed(users[0]));
    if (isLit) node.parentNode.append(node); // on top of a shared lane
  }
  byId("fold").textContent = groups.some((group) => !view.open.has(group)) ? "Unfold" : "Fold";
}

// Where the middle of the window is in the drawing, and the means to move it.
function middle() {
  const outer = byId("view").getBoundingClientRect(), inner = byId("frame").getBoundingClientRect();
  const { clientWidth, clientHeight } = byId("view");
  return {
    x: (outer.left + clientWidth / 2 - inner.left) / drawing.scale,
    y: (outer.top + clientHeight / 2 - inner.top) / drawing.scale,
    width: clientWidth / drawing.scale, height: clientHeight / drawing.scale,
  };
}

function lookAt(x, y) {
  const { clientWidth, clientHeight } = byId("view");
  byId("view").scrollTo(x * drawing.scale - clientWidth / 2, y * drawing.scale - clientHeight / 2);
  followView();
}

// The title of an open group stays in the window for as long as the group does.
function followView() {
  const seen = middle(), left = seen.x - seen.width / 2;
  drawOverview();
  for (const { item, x, width } of drawing.boxes) {
    if (!view.open.has(item) || x > left + seen.width || x + width < left) continue;
    const room = width - measure(item).width;
    item.handle.style.textIndent = `${Math.max(0, Math.min(left - x, room))}px`;
  }
}

function reveal(thing) {
  const row = drawing.rows.find(({ tensor }) => tensor === thing);
  const box = drawing.boxes.find(({ item, node }) => item === thing || node === row?.box);
  if (box) lookAt(box.x + Math.min(box.width, middle().width - 40) / 2, box.y + box.height / 2);
}

function zoom(scale) {
  const { x, y } = middle(), { width, height } = drawing;
  drawing.scale = scale = Math.min(2.5, Math.max(scale, Math.min(0.2, fitting())));
  byId("frame").style.cssText = `width:${width * scale}px;height:${height * scale}px`;
  byId("canvas").style.cssText = `width:${width}px;height:${height}px;transform:scale(${scale})`;
  lookAt(x, y);
}

function fitting() {
  const { offsetWidth, offsetHeight } = byId("view");
  return Math.min(1.4, (offsetWidth - 2) / drawing.width, (offsetHeight - 2) / drawing.height);
}

// The whole drawing if it can then be read, or else full size, or nearly, and as much as fits.
function zoomToRead() {
  const upright = (byId("view").offsetHeight - 14) / drawing.height;
  zoom(fitting() >= READABLE ? fitting() : Math.max(READABLE, Math.min(1, upright)));
}

// The whole drawing, squeezed to the canvas, with a frame around the part in the window.
function drawOverview() {
  const canvas = byId("overview"), pen = canvas.getContext("2d"), style = getComputedStyle(canvas);
  [canvas.width, canvas.height] = [2 * canvas.clientWidth, 2 * canvas.clientHeight];
  const across = canvas.width / drawing.width, down = canvas.height / drawing.height;
  const [plain, accent, ink] = ["--edge", "--accent", "--ink"].map((name) => style.getPropertyValue(name));
  for (const { node: { classList }, x, y, width, height } of drawing.boxes) {
    const isOpen = classList.contains("open");
    pen.fillStyle = !isOpen && (classList.contains("lit") || classList.contains("current")) ? accent : plain;
    pen.globalAlpha = isOpen ? 0.2 : 0.8;
    pen.fillRect(x * across, y * down, Math.max(1, width * across), height * down);
  }
  const { x, y, ...seen } = middle();
  const width = Math.min(seen.width, drawing.width), height = Math.min(seen.height, drawing.height);
  Object.assign(pen, { strokeStyle: ink, lineWidth: 3, globalAlpha: 1 });
  pen.strokeRect((x - width / 2) * across, (y - height / 2) * down, width * across, height * down);
}
