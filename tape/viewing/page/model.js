// The tape as objects that point to each other, and what is known of it at each step.

const unique = (things) => [...new Set(things)];
const sizeOf = (shape) => shape.reduce((size, length) => size * length, 1);

const { ops, tensors, tree } = facts;
const pictures = facts.pictures.map(([norm, largest, columns, cells, block]) =>
  ({ norm, largest, columns, cells, block }));

// Step 0 is the whole tape, finished. Then come the ops, the turn, and the closures.
const TURN = ops.length + 1, LAST = facts.output === null ? ops.length : TURN + ops.length;
const backwardStep = (op) => TURN + ops.length - op.index;
const opAt = (step) => ops[step < TURN ? step - 1 : TURN + ops.length - step];
const view = { now: 0, chosen: null, open: new Set([tree]), inFull: new Set() };

tensors.forEach((tensor, index) => {
  const shares = tensor.shares.map(([source, added, total]) => ({
    source, op: ops[source], added: pictures[added], total: pictures[total],
  }));
  const grad = shares.at(-1)?.total;
  Object.assign(tensor, { index, shares, grad, value: pictures[tensor.value], users: [] });
});
ops.forEach((op, index) => {
  const [inputs, outputs] = [op.inputs, op.outputs].map((ids) => ids.map((id) => tensors[id]));
  Object.assign(op, { index, inputs, outputs, ops: [op] });
  for (const y of outputs) y.maker = op;
  for (const x of unique(inputs)) x.users.push(op);
});

// A group has `ops`, `inputs` and `outputs` as an op has.
const groups = [];
const holds = (item, op) => op.index >= item.ops[0].index && op.index <= item.ops.at(-1).index;
const ancestors = (item) => (item.parent ? [...ancestors(item.parent), item.parent] : []);
(function link(group) {
  group.children = group.children.map((child) => (child.children ? link(child) : ops[child]));
  for (const child of group.children) child.parent = group;
  group.ops = group.children.flatMap((child) => child.ops);
  group.inputs = unique(group.ops.flatMap((op) => op.inputs))
    .filter((x) => !x.maker || !holds(group, x.maker));
  group.outputs = group.ops.flatMap((op) => op.outputs)
    .filter((y) => !y.users.length || !holds(group, y.users.at(-1)));
  if (group !== tree) groups.push(group);
  return group;
})(tree);

// A leaf that several steps of a loop use is a parameter, in a module or not.
for (const x of tensors.filter((one) => one.kind === "leaf")) {
  const steps = unique(x.users.map((op) => ancestors(op).find((group) => group.step)));
  if (steps.filter(Boolean).length > 1) x.kind = "parameter";
}

const placeOf = (item) => ancestors(item).slice(1).map((group) => group.title).join(" › ");
const isComputed = (op) => view.now === 0 || view.now > op.index;
const arrival = ({ op, source }) => (op ? backwardStep(op) : source === "earlier" ? Infinity : TURN);

// The gradient at the current step, or null if none has come. Its picture may be unknown.
function gradientNow(tensor) {
  const come = tensor.shares.filter((share) => view.now === 0 || arrival(share) <= view.now);
  if (!come.length) return null;
  return { picture: come.at(-1).total, partial: come.length < tensor.shares.length };
}

// An array of one entry as that entry, with its sign, and any other as its norm.
const magnitude = (tensor, picture) => (sizeOf(tensor.shape) === 1 ? picture.cells : picture.norm);

// The tensors and ops that a tensor's gradient passes on its way from the output.
function pathsTo(tensor) {
  const found = new Set([tensor]);
  for (const x of found) {
    for (const { op } of x.shares ?? []) {
      if (!op) continue;
      found.add(op);
      for (const y of op.outputs) if (y.shares.length) found.add(y);
    }
  }
  return found;
}
