// An array in the panel: its numbers, or a heat map where they would not fit.

const SHADES = 12; // on each side of zero, as in pictures.py
const NEGATIVE = [37, 99, 235], POSITIVE = [220, 38, 38], NOT_FINITE = [192, 38, 211];

const parsed = (text) => Number(text.replace("inf", "Infinity"));

function rounded(text) {
  const x = parsed(text), size = Math.abs(x);
  if (!Number.isFinite(x) || x === 0) return text;
  return size < 1e-3 || size >= 1e4 ? x.toExponential(1) : String(Number(x.toPrecision(3)));
}

// From −1 to 1 for each cell, or NaN. Only a zero is 0.
function shades({ cells, block, largest }) {
  if (block) return [...cells].map((c) => (c === "z" ? NaN : (c.charCodeAt(0) - 109) / SHADES));
  return cells.split(" ").map(parsed).map((x) => (Number.isFinite(x) ? x && x / largest : NaN));
}

// Red, green, blue and opacity.
function colour(shade) {
  if (Number.isNaN(shade)) return [...NOT_FINITE, 255];
  return [...(shade < 0 ? NEGATIVE : POSITIVE), shade && 40 + 215 * Math.abs(shade)];
}

function heatMap(picture, tallest, entry) {
  const { columns, block } = picture;
  picture.pixels ??= new ImageData(new Uint8ClampedArray(shades(picture).flatMap(colour)), columns);
  const rows = picture.pixels.height, widest = Math.max(112, 1.4 * tallest);
  const canvas = Object.assign(element("canvas", "heat"), { width: columns, height: rows });
  canvas.getContext("2d").putImageData(picture.pixels, 0, 0);
  canvas.style.width = `${Math.min(widest, 20 * columns)}px`;
  canvas.style.height = `${Math.min(tallest, 20 * rows)}px`;
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const row = Math.floor((offsetY / canvas.clientHeight) * rows);
    const column = Math.floor((offsetX / canvas.clientWidth) * columns);
    canvas.title = block
      ? `From row ${row * block[0]}, column ${column * block[1]}: the largest of ${block.join(" × ")}`
      : `Row ${row}, column ${column}: ${picture.cells.split(" ")[row * columns + column]}`;
  };
  const map = element("div", "map", canvas);
  if (entry) {
    const [high, wide] = block ?? [1, 1], width = entry.tensor.shape.at(-1);
    const mark = map.appendChild(element("span", "mark"));
    entry.marks.push((index) => {
      mark.style.left = `${(100 * (Math.floor((index % width) / wide) + 0.5)) / columns}%`;
      mark.style.top = `${(100 * (Math.floor(index / width / high) + 0.5)) / rows}%`;
    });
    canvas.onclick = ({ offsetX, offsetY }) => {
      const row = Math.floor((offsetY / canvas.clientHeight) * rows) * high;
      entry.pickNear(row, Math.floor((offsetX / canvas.clientWidth) * columns) * wide);
    };
  }
  const key = element("small", "", `norm ${rounded(picture.norm)}\nmax ±${rounded(picture.largest)}`);
  return element("div", "mapped", map, key);
}

// `room` has the most numbers that are printed, and the height of the tallest heat map.
// If it has an `entry` that the reader follows, that is marked, and a click picks another.
function figure(className, caption, picture, room, missing = "not known") {
  const made = element("figure", className, element("figcaption", "", caption));
  const cells = picture?.cells.split(" ");
  if (!picture) {
    made.append(element("small", "", missing));
  } else if (picture.block || cells.length > room.numbers) {
    made.append(heatMap(picture, room.height, room.entry));
  } else {
    const grid = element("div", "numbers", ...cells.map((cell) => element("span", "", cell)));
    grid.style.setProperty("--columns", picture.columns);
    grid.classList.toggle("vector", cells.length === picture.columns);
    made.append(grid);
    [...(room.entry ? grid.children : [])].forEach((cell, at) => {
      room.entry.marks.push((index) => cell.classList.toggle("marked", index === at));
      cell.onclick = () => room.entry.pickNear(Math.floor(at / picture.columns), at % picture.columns);
    });
  }
  return made;
}
