// Places a group's children in columns, so that every arrow points to the right.
// An open group is laid out first, and is then one large box with ports on its sides.

const COLUMN_GAP = 28, ROW_GAP = 9, MARGIN = 10, LINE = 22, LETTER = 9.7;
const LONGEST_LANE = 12, MOST_GIVEN = 6; // columns; inputs from outside the tape, for one box

// Puts each slot near the mean height of its neighbours, but neither on nor far from the next.
// A pull towards the middle keeps a long tape from drifting up or down.
function arrange(column, side) {
  for (const slot of column) {
    const near = slot[side];
    if (near.length) slot.y = near.reduce((sum, y) => sum + y(), 0) / near.length;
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
  for (const slot of column) slot.y -= 0.5 * shift + 0.5 * middle;
}

// The inputs of a box that get an arrow. A folded group keeps its parameters to itself.
function drawnInputs(item) {
  if (view.open.has(item)) return item.inputs.filter((x) => x.maker);
  const hidden = ["number", ...(item.children ? ["parameter", "constant"] : [])];
  let given = 0;
  return unique(item.inputs).filter((x) =>
    x.maker || x === view.chosen || (!hidden.includes(x.kind) && given++ < MOST_GIVEN));
}

// Returns the group's size, slots and arrows, and the height of each tensor's port.
// `measure` gives the size of a box, and the heights at which its results leave it.
function layOut(group, measure) {
  const slots = [], links = [], homes = new Map(), entries = new Map(), exits = new Map();
  const add = (slot) => {
    slots.push({ width: 0, height: 0, column: 0, y: 0, before: [], after: [], ...slot });
    return slots.at(-1);
  };
  for (const item of group.children) {
    const inputs = drawnInputs(item);
    for (const x of inputs.filter((one) => !homes.has(one))) {
      homes.set(x, add(x.maker ? { isPort: true } : { item: x, ...measure(x) }));
      if (x.maker) entries.set(x, homes.get(x));
    }
    const slot = add({ item, ...(view.open.has(item) ? layOut(item, measure) : measure(item)) });
    for (const tensor of inputs) {
      const users = tensor.users.filter((op) => holds(item, op));
      links.push({ tensor, users, from: homes.get(tensor), to: slot });
      slot.column = Math.max(slot.column, homes.get(tensor).column + 1);
    }
    for (const y of item.outputs) homes.set(y, slot);
  }
  const end = 1 + slots.reduce((most, slot) => Math.max(most, slot.column), 0);
  for (const tensor of group === tree ? [] : group.outputs) {
    const users = tensor.users.filter((op) => !holds(group, op));
    if (!users.length) continue;
    exits.set(tensor, add({ isPort: true, column: end }));
    links.push({ tensor, users, from: homes.get(tensor), to: exits.get(tensor) });
  }

  // What reads no result moves up to its first use.
  for (const { from, to } of links) {
    (from.targets ??= []).push(to);
    to.fed = (to.fed ?? 0) + (from.isPort || from.item.ops ? 1 : 0);
  }
  for (const slot of [...slots].reverse()) {
    if (slot.isPort || !slot.targets || slot.fed) continue;
    slot.column = slot.targets.reduce((least, to) => Math.min(least, to.column), Infinity) - 1;
  }

  // A tensor that skips columns gets a lane of empty slots, which all its arrows share.
  const offset = (slot, ports, x) => slot[ports]?.get(x) ?? slot.height / 2;
  const level = (slot, ports, x) => slot.y - slot.height / 2 + offset(slot, ports, x);
  const join = (from, to, x) => {
    from.after.push(() => level(to, "entries", x));
    to.before.push(() => level(from, "exits", x));
  };
  const lanes = new Map();
  for (const link of links) {
    const { tensor, from, to } = link, length = to.column - from.column;
    if (length > LONGEST_LANE) continue;
    const lane = lanes.get(tensor) ?? lanes.set(tensor, [from]).get(tensor);
    while (lane.length < length) {
      lane.push(add({ column: from.column + lane.length }));
      join(lane.at(-2), lane.at(-1), tensor);
    }
    join(lane[length - 1], to, tensor);
    link.via = lane.slice(1, length);
  }

  const sparse = [];
  for (const slot of slots) (sparse[slot.column] ??= []).push(slot);
  const columns = sparse.filter(Boolean);
  for (let round = 0; round < 4; round++) {
    [...columns].reverse().forEach((column) => arrange(column, "after"));
    columns.forEach((column) => arrange(column, "before"));
  }
  const highest = slots.reduce((y, slot) => Math.min(y, slot.y - slot.height / 2), 0);
  let left = MARGIN, height = 0;
  for (const column of columns) {
    const room = column.reduce((most, slot) => Math.max(most, slot.width), 0);
    for (const slot of column) {
      slot.y += MARGIN + (group === tree ? 0 : LINE + 4) - highest;
      Object.assign(slot, { x: left, room, top: slot.y - slot.height / 2 });
      height = Math.max(height, slot.top + slot.height + MARGIN);
    }
    left += room + COLUMN_GAP;
  }
  const width = Math.max(left - COLUMN_GAP + MARGIN, group === tree ? 0 : measure(group).width);

  const arrows = links.map(({ tensor, users, from, to, via }) => {
    let x = from.x + from.room, y = level(from, "exits", tensor);
    let path = `M${from.isPort ? 0 : from.x + from.width} ${y}H${x}`;
    const bend = (nextX, nextY) => {
      path += `C${(x + nextX) / 2} ${y} ${(x + nextX) / 2} ${nextY} ${nextX} ${nextY}`;
      y = nextY;
    };
    const floor = { x: x + COLUMN_GAP, y: height - 3, room: to.x - x - 2 * COLUMN_GAP };
    for (const slot of via ?? [floor]) { // a very long arrow runs under everything
      bend(slot.x, slot.y);
      path += `H${(x = slot.x + slot.room)}`;
    }
    bend(to.x - 6, level(to, "entries", tensor));
    path += to.isPort ? `H${width}` : to.slots ? "h6" : "h5m-5 -4l5 4l-5 4";
    return { tensor, users, path };
  });
  const heights = (ports) => new Map([...ports].map(([x, slot]) => [x, slot.y]));
  const boxes = slots.filter((slot) => slot.item);
  return { width, height, slots: boxes, arrows, entries: heights(entries), exits: heights(exits) };
}
