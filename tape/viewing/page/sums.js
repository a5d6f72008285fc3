// One entry of a gradient, followed through each of its shares to their sum.

// The flat indices of the entries that the page holds, and each one's shares.
function exactShares(tensor) {
  const { entries, itemSize, shares } = tensor.exact;
  const bytes = Uint8Array.from(atob(shares), (letter) => letter.charCodeAt(0));
  const numbers = new (itemSize === 4 ? Float32Array : Float64Array)(bytes.buffer);
  const count = numbers.length / tensor.shares.length;
  return {
    indices: entries ?? [...Array(count).keys()],
    sharesAt: (at) => tensor.shares.map((_, share) => numbers[share * count + at]),
  };
}

function subscript({ shape }, index) {
  const parts = shape.map((size, axis) => Math.floor(index / sizeOf(shape.slice(axis + 1))) % size);
  return parts.length ? `[${parts.join(", ")}]` : "";
}

const spelled = (x) => (x && Math.abs(x) < 1e-3 ? x.toExponential(3) : x.toPrecision(4));
const leastBy = (things, cost) => things.reduce((best, one) => (cost(one) < cost(best) ? one : best));

// The card with the sum, and `pickNear` and `marks` for the figures. Call `show` once those exist.
function followedEntry(tensor) {
  const { indices, sharesAt } = (tensor.decoded ??= exactShares(tensor)), places = [...indices.keys()];
  const rows = element("tbody", ""), marks = [], width = tensor.shape.at(-1) ?? 1;
  const line = (tag, ...cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const menu = element("select", "");
  for (const index of indices) menu.append(new Option(subscript(tensor, index)));
  tensor.followed ??= leastBy(places, (at) => -Math.abs(sharesAt(at).reduce((a, b) => a + b)));

  function show(at = tensor.followed) {
    let sum = 0;
    tensor.followed = menu.selectedIndex = at;
    rows.replaceChildren(...sharesAt(at).map((share, count) => {
      const { op, source } = tensor.shares[count];
      return line("td", op ? op.outputs[0].label : source, spelled(share), spelled((sum += share)));
    }));
    total.textContent = `= ${spelled(sum)}`;
    marks.forEach((mark) => mark(indices[at]));
  }
  const pickNear = (row, column) => show(leastBy(places, (at) =>
    Math.hypot(Math.floor(indices[at] / width) - row, (indices[at] % width) - column)));

  Object.assign(menu, { id: "entry", ariaLabel: "The entry to follow", onchange: () => show(menu.selectedIndex) });
  menu.hidden = sizeOf(tensor.shape) === 1;
  const total = element("b", "grad"), size = sizeOf(tensor.shape).toLocaleString("en");
  const table = element("table", "", element("thead", "", line("th", "from", "share", "sum so far")), rows);
  const sum = Object.assign(element("div", "sum", table), { tabIndex: 0, role: "group", ariaLabel: "The sum" });
  const lacking = tensor.exact.entries ? [element("small", "", `The page holds ${indices.length} of ${size} entries.`)] : [];
  const made = element("div", "card entry", element("h2", "", `∇${tensor.label}`, menu, " ", total), sum, ...lacking);
  return { tensor, card: made, marks, pickNear, show };
}
