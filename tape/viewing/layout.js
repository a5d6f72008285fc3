// Places boxes in columns, so that every arrow points to the right and none runs under a box.

const BOX_WIDTH = 140, COLUMN_GAP = 36, ROW_GAP = 16, MARGIN = 20;
const TITLE_HEIGHT = 24, LINE_HEIGHT = 20, TENSOR_PADDING = 6;

// A box shows a value and a gradient for each tensor, under its name if the title has no room.
function tensorHeight(box, tensor) {
  const lines = (box.outputs.length > 1 ? 1 : 0) + (tensor.constant ? 1 : 2);
  return lines * LINE_HEIGHT + TENSOR_PADDING;
}

// An op stands one column after its last input; anything else just before its first use.
function assignColumns(boxes, homes) {
  const columns = boxes.map(() => Infinity);
  boxes.forEach((box, index) => {
    if (box.kind !== "op") return;
    const sources = box.inputs.map((id) => homes[id]);
    const ops = sources.filter((source) => boxes[source].kind === "op");
    columns[index] = 1 + Math.max(0, ...ops.map((source) => columns[source]));
  });
  const firstUse = boxes.map(() => Infinity);
  for (let index = boxes.length - 1; index >= 0; index--) {
    if (firstUse[index] < Infinity) columns[index] = firstUse[index] - 1;
    for (const id of boxes[index].inputs) {
      firstUse[homes[id]] = Math.min(firstUse[homes[id]], columns[index]);
    }
  }
  return columns;
}

// Puts each slot near the mean height of its neighbours, but neither on nor far from the next.
// A pull towards the middle keeps a long tape from drifting up or down.
function arrange(column, side) {
  for (const slot of column) {
    const near = slot[side];
    if (near.length) slot.y = near.reduce((sum, other) => sum + other.y, 0) / near.length;
  }
  column.sort((a, b) => a.y - b.y);
  let bottom = -Infinity, shift = 0;
  for (const slot of column) {
    const snug = bottom + slot.height / 2;
    const y = slot === column[0] ? slot.y : Math.min(Math.max(slot.y, snug), snug + 2 * ROW_GAP);
    shift += (y - slot.y) / column.length;
    slot.y = y;
    bottom = y + slot.height / 2 + ROW_GAP;
  }
  const middle = (column[0].y - column[0].height / 2 + bottom - ROW_GAP) / 2;
  for (const slot of column) slot.y -= 0.6 * shift + 0.4 * middle;
}

// Returns a rectangle for each box, a path for each arrow, and the size of the whole.
function layOut(boxes, tensors) {
  const homes = [], offsets = [], columns = [];
  boxes.forEach((box, index) => box.outputs.forEach((id) => (homes[id] = index)));
  const addSlot = (column, height) => {
    const slot = { column, height, y: 0, before: [], after: [] };
    (columns[column] ??= []).push(slot);
    return slot;
  };
  const link = (from, to) => (from.after.push(to), to.before.push(from));

  const slots = assignColumns(boxes, homes).map((column, index) => {
    const box = boxes[index];
    let height = TITLE_HEIGHT;
    for (const id of box.outputs) {
      offsets[id] = height + tensorHeight(box, tensors[id]) / 2;
      height += tensorHeight(box, tensors[id]);
    }
    return addSlot(column, tensors[box.outputs[0]].number ? TITLE_HEIGHT : height);
  });

  // A tensor that skips columns gets a lane of empty slots, which all its arrows share.
  const lanes = homes.map((home) => [slots[home]]), routes = [];
  boxes.forEach((box, target) => box.inputs.forEach((id) => {
    const lane = lanes[id], length = slots[target].column - lane[0].column;
    while (lane.length < length) {
      lane.push(addSlot(lane[0].column + lane.length, 0));
      link(lane.at(-2), lane.at(-1));
    }
    link(lane[length - 1], slots[target]);
    routes.push({ id, target, via: lane.slice(1, length), from: lane[length - 1] });
  }));

  const filled = columns.filter(Boolean);
  for (let round = 0; round < 4; round++) {
    filled.forEach((column) => arrange(column, "before"));
    [...filled].reverse().forEach((column) => arrange(column, "after"));
  }
  let highest = 0, lowest = 0;
  filled.flat().forEach((slot, index) => {
    highest = Math.min(index ? highest : Infinity, slot.y - slot.height / 2);
    lowest = Math.max(index ? lowest : -Infinity, slot.y + slot.height / 2);
  });
  const left = (slot) => MARGIN + slot.column * (BOX_WIDTH + COLUMN_GAP);
  const top = (slot) => MARGIN + slot.y - slot.height / 2 - highest;

  // Arrows enter a box in the order of the heights that they come from, so as not to cross.
  const entered = boxes.map(() => 0);
  routes.sort((a, b) => a.from.y - b.from.y || a.id - b.id);
  const arrows = routes.map(({ id, target, via }) => {
    const order = entered[target]++;
    const source = slots[homes[id]], end = slots[target], count = boxes[target].inputs.length;
    let y = top(source) + (boxes[homes[id]].outputs.length > 1 ? offsets[id] : source.height / 2);
    let path = `M${left(source) + BOX_WIDTH} ${y}`;
    for (const slot of [...via, end]) {
      const x = left(slot), bend = x - COLUMN_GAP / 2 - 3;
      const next = top(slot) + (slot.height * (order + 1)) / (count + 1);
      path += `C${bend} ${y} ${bend} ${next} ${x - 7} ${next}`;
      path += slot === end ? "h5m-5 -4l5 4l-5 4" : `h${BOX_WIDTH + 7}`;
      y = next;
    }
    return { target, path };
  });
  return {
    places: slots.map((slot) => ({ x: left(slot), y: top(slot), height: slot.height })),
    arrows,
    width: 2 * MARGIN + Math.max(0, columns.length * (BOX_WIDTH + COLUMN_GAP) - COLUMN_GAP),
    height: 2 * MARGIN + lowest - highest,
  };
}
