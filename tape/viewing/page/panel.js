// The panel under the graph: the current step, or the chosen tensor and its shares.

// The most numbers that are printed, and the height of the tallest heat map.
const ROOMS = [[64, 150], [64, 100], [36, 70], [16, 52], [8, 36], [4, 36], [1, 36]];
const SHAPES = ["roomy", "roomy tall", "", "tall", "upright"]; // classes, the largest print first
const MOST_CARDS = 500;
const SOURCES = {
  start: "the start of the pass", later: "later entries, not drawn", earlier: "earlier entries, not drawn",
};
const FINISHED = facts.replayed ? "gradient" : "gradient held now";

const chip = (tensor) => button("chip", () => choose(tensor), tensor.label);
const listed = (things) => things.flatMap((thing, index) => (index ? [", ", thing] : [thing]));
const shapeOf = ({ shape }) => (shape.length ? `(${shape.join(", ")}${shape.length === 1 ? "," : ""})` : "scalar");
const valueOf = (x, room) =>
  figure("value", x.mayBeNewer ? "value held now" : "value", x.value, room, "left out: it may have moved");

// The first few tensors, and a button for the rest.
function chips(list) {
  const all = list.map((x) => (x.kind === "number" ? x.label : chip(x)));
  if (list.length <= 8) return all;
  const more = button("chip", () => {
    more.replaceWith(...listed(all.slice(7)));
    all[7].focus?.();
  }, `… ${list.length - 7} more`);
  return [...all.slice(0, 7), more];
}

const call = (op) => [...listed(chips(op.outputs)), ` = ${op.name}(`, ...listed(chips(op.inputs)), ")"];
const keptBy = (op) => (op.kept.length ? `its closure keeps ${op.kept.join(", ")}` : "");

function card(heading, remark, ...figures) {
  const title = element("h2", "", ...heading, " ", element("small", "", remark));
  return element("div", "card", title, element("div", "figures", ...figures));
}

function gradientFigure(tensor, room, name = FINISHED) {
  const grad = gradientNow(tensor);
  if (!grad) return figure("grad", name, null, room, "none has come");
  if (!grad.partial) return figure("grad", name, grad.picture, room);
  return figure("grad partial", "sum so far", grad.picture, room);
}

function opStory(op, room) {
  const isBackward = view.now > TURN, [words, source] = facts.rules[op.rule];
  const inputs = unique(op.inputs).filter((x) => x.kind !== "number").slice(0, MOST_CARDS).map((x) => {
    const share = isBackward && x.shares.find((one) => one.op === op), figures = [valueOf(x, room)];
    if (share && x.shares.length === 1) {
      figures.push(figure("grad changed", `${FINISHED}: one share`, share.total, room));
    } else if (share) {
      figures.push(figure("grad changed", "share added", share.added, room));
      figures.push(gradientFigure(x, room, `${FINISHED}, complete`));
    }
    const roles = op.roles.filter((_, slot) => op.inputs[slot] === x).join(" and ");
    return card([chip(x)], `${roles || "input"}: ${shapeOf(x)}`, ...figures);
  });
  const results = op.outputs.slice(0, MOST_CARDS).map((y) => card(
    [chip(y)], `${op.outputs.length > 1 ? "result" : "y"}: ${shapeOf(y)}`,
    valueOf(y, room), ...(isBackward ? [gradientFigure(y, room, `${FINISHED}, dy`)] : [])));
  const skipped = isBackward && !op.ran;
  return {
    phase: isBackward ? "backward" : "forward",
    heading: call(op),
    place: [placeOf(op), `entry ${facts.first + op.index}`].filter(Boolean).join(" › "),
    kept: keptBy(op),
    words: skipped ? "No gradient came this way, so this closure does not run." : words,
    cards: isBackward
      ? [...results, ...inputs, ...(source && !skipped ? [element("pre", "", source)] : [])]
      : [...inputs, ...results],
  };
}

// A chosen tensor shows the finished pass, whatever the step.
function tensorStory(x, space) {
  const entry = x.exact && followedEntry(x), room = { ...space, entry };
  const shares = x.shares.slice(0, MOST_CARDS).map((share) => {
    const { op } = share, isAhead = view.now > 0 && arrival(share) > view.now;
    const step = op && button("chip", () => go(backwardStep(op)), op.name);
    const from = op ? [...listed(chips(op.outputs)), " by ", step] : [SOURCES[share.source]];
    const caption = isAhead ? "share, still to come" : "share";
    const made = card(["from ", ...from], op?.parent.title ?? "", figure("grad", caption, share.added, room));
    made.classList.add("share");
    return made;
  });
  if (x.shares.length > MOST_CARDS) shares.push(`and ${x.shares.length - MOST_CARDS} more`);
  const finished = facts.replayed ? "finished gradient" : FINISHED;
  const grad = x.shares.length ? [figure("grad changed", finished, x.grad, room)] : [];
  const onward = x.maker ? " It goes on to the inputs above." : "";
  const lacking = facts.output === null ? "" : "No gradient comes to it.";
  const own = card([x.label], shapeOf(x), valueOf(x, room), ...grad), curve = curveOf(x);
  if (curve) own.firstChild.append(" ", button("chip plot", () => follow(curve), "Plot it by step"));
  entry?.show();
  return {
    phase: x.kind,
    heading: x.maker ? call(x.maker) : [x.label],
    place: x.maker ? placeOf(x.maker) : "",
    kept: x.maker ? keptBy(x.maker) : "",
    words: x.shares.length
      ? `The gradient of ${x.label} comes from ${facts.output} by the lit paths, ` +
        `in ${counted(x.shares.length, "share")}.${onward}`
      : lacking,
    cards: [own, ...(entry ? [entry.card] : []), ...shares],
  };
}

function turnStory(room) {
  const reached = tensors.filter(gradientNow).slice(0, MOST_CARDS);
  return {
    phase: "backward",
    heading: [`from ${facts.output}`],
    words: "The output gets its own gradient. Then the closures run, last to first: each takes " +
      "the gradient of its result, dy, and adds a share to the gradient of each input.",
    cards: reached.map((x) => card([chip(x)], shapeOf(x), gradientFigure(x, room))),
  };
}

function wholeStory() {
  const of = (kind) => tensors.filter((x) => kind.includes(x.kind)).slice(0, 40);
  const list = (title, found) =>
    (found.length ? [card([title], "", element("div", "chips", ...found.map(chip)))] : []);
  const key = (className, sign, meaning) => [element("b", className, sign), element("span", "", meaning)];
  const legend = element("div", "legend",
    ...key("value", "0.5", "a value; of several entries, their norm"),
    ...key("grad", "∇0.5", "a gradient; ∇0.5… is a sum so far, and ? is not known"),
    ...key("", "h@2", "h in time step 2"),
    ...key("", "▸", "a layer or a time step, which unfolds on a click"),
    ...key("scale", "− 0 +", "a heat map; purple is NaN or infinite"));
  return {
    phase: "whole",
    heading: [ops.length ? counted(ops.length, "op") : "The tape is empty"],
    words: "Choose a tensor to see where its gradient comes from, or step with ← and →.",
    cards: [
      card(["Key"], "", legend),
      ...list("Output and leaves", [...tensors.filter((x) => x.label === facts.output), ...of(["leaf"])]),
      ...list("Parameters", of(["parameter"])),
    ],
  };
}

// Tries ever smaller arrays until the story fits. On a phone the panel may scroll down.
function tell() {
  const panel = byId("panel"), op = opAt(view.now), hadFocus = panel.contains(document.activeElement);
  const isPhone = matchMedia("(max-width: 700px)").matches;
  const parts = view.chosen?.shares ?? (op ? unique([...op.inputs, ...op.outputs]) : []);
  const isLong = isPhone || parts.length > 12; // it scrolls at any size
  const fits = (shape) => {
    panel.className = shape;
    const { scrollWidth, clientWidth, scrollHeight, clientHeight } = panel;
    return scrollWidth <= clientWidth && (isLong || scrollHeight <= clientHeight);
  };
  for (const [numbers, height] of ROOMS.slice(isLong ? 2 : 0)) {
    const room = { numbers, height };
    const story = view.chosen ? tensorStory(view.chosen, room)
      : op ? opStory(op, room) : view.now ? turnStory(room) : wholeStory();
    const [rule, ...more] = story.words.split("\n\n");
    const words = element("p", "", [rule, ...more.slice(0, 1)].join(" ").replaceAll("`", ""));
    words.title = story.words;
    const phase = element("span", "phase", story.phase), place = element("small", "", [story.place, story.kept].filter(Boolean).join("; "));
    panel.replaceChildren(
      element("h1", "", phase, ...story.heading, " ", place), words, element("div", "cards", ...story.cards));
    if ((isLong ? ["", "upright"] : SHAPES).some(fits)) break;
    panel.className = "";
  }
  panel.scrollTo(0, 0);
  if (hadFocus) panel.focus({ preventScroll: true });
}
