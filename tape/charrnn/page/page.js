// The controls, the text and the bars. The model's symbols and labels reach them only as text nodes.

const BARS = 12;
const LONGEST_ITEM = 2000; // characters
const LONGEST_RUN = 10000; // characters, after which Start must be pressed again
const PACE = facts.lines ? 20 : 10; // milliseconds from one symbol to the next
const SLICE = 8; // milliseconds of work before the browser gets its turn
const NAMES = new Map([[" ", "space"], ["\t", "tab"], ["\n", "new line"]]);
if (facts.lines) NAMES.set("\n", "end").set("\u2028", "new line");

const toBytes = (text) => Array.from(new TextEncoder().encode(text), (b) => String.fromCharCode(b));

// A name for a symbol that would not show as it is, or else undefined.
function nameOf(symbol) {
  const hex = symbol.codePointAt(0).toString(16).toUpperCase();
  if (NAMES.has(symbol)) return NAMES.get(symbol);
  if (facts.bytes) return /^[^!-~]$/.test(symbol) ? `0x${hex.padStart(2, "0")}` : undefined;
  if (/^[\p{C}\p{Z}\p{DI}\u2800]$/u.test(symbol)) return `U+${hex.padStart(4, "0")}`;
}

function shown(symbol) {
  const name = nameOf(symbol);
  return name ? element("span", "name", name) : element("bdi", "", symbol.replace(/^\p{M}/u, "◌$&"));
}

// Jobs are generators, and run in turn. One that yields a number waits that many milliseconds.
let jobs = [], timer = null;

function work() {
  timer = null;
  const end = performance.now() + SLICE;
  while (jobs.length && timer === null) {
    const { done, value } = jobs[0].next();
    if (done) jobs.shift();
    else if (value || performance.now() > end) timer = setTimeout(work, value);
  }
  requestDrawing();
}

function schedule(job) {
  jobs.push(job);
  timer ??= setTimeout(work);
}

// The prime and the place after it; where the text has got to, and its ways on; the item's length.
let prime, primed, place, options = [], length, decoder;
let writing = null; // the job that writes, if it is to go on

function write(text, className) {
  length += [...text].length;
  if (facts.bytes) {
    text = decoder.decode(Uint8Array.from(text, (byte) => byte.charCodeAt(0)), { stream: true });
  }
  text.split("\n").forEach((part, index) => {
    if (index) newLine();
    if (!part) return;
    const line = byId("text").lastChild;
    if (line.lastChild?.className !== className) line.append(element("span", className, ""));
    line.lastChild.firstChild.appendData(facts.lines ? part.replaceAll("\u2028", "\n") : part);
  });
}

function newLine() {
  byId("text").append(Object.assign(element("div", "line"), { dir: "auto" }));
}

function beginItem() {
  [place, length] = [primed, 0];
  write(prime, "given");
}

// Add text, which leads to the place `next`.
function* add(text, className, next) {
  const room = facts.lines ? LONGEST_ITEM - length : Infinity;
  const ends = facts.lines && (text === "\n" || [...text].length >= room);
  write([...text].slice(0, room).join(""), className);
  if (ends && (text !== "\n" || !room)) write("\n");
  if (ends) beginItem();
  else place = yield* next;
  options = yield* choices(place);
}

function* readPrime() {
  let text = byId("prime").value;
  if (!facts.bytes) text = text.replaceAll("\ufeff", "").normalize("NFC");
  if (facts.lines) text = text.replace(/^\n+|\n+$/g, "").replaceAll("\n", "\u2028");
  const all = facts.bytes ? toBytes(text) : [...text];
  const unknown = all.filter((one) => !idOf.has(one)), kinds = [...new Set(unknown)];
  byId("note").replaceChildren(...(unknown.length ? [
    `Passed over ${counted(unknown.length, facts.bytes ? "byte" : "character")} `,
    "that the model does not know:",
    ...kinds.slice(0, 8).flatMap((one) => [" ", shown(one)]),
    kinds.length > 8 ? " …" : "",
  ] : []));
  const known = all.filter((one) => idOf.has(one));
  prime = (facts.lines ? known.slice(0, LONGEST_ITEM) : known).join("");
  const label = byId("label").value;
  primed = yield* read(yield* begin(label ? Number(label) : null), prime);
  decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  byId("text").replaceChildren();
  newLine();
  beginItem();
  options = yield* choices(place);
}

function* keepWriting() {
  for (let count = 0; writing === jobs[0]; ) {
    const due = performance.now() + PACE;
    const { text, id, from } = draw(options, byId("temperature").valueAsNumber);
    yield* add(text, "drawn", feed(from, [id]));
    const isNewItem = facts.lines && place === primed;
    count += text.length + (isNewItem ? prime.length : 0);
    if (count >= LONGEST_RUN && (isNewItem || !facts.lines)) setWriting(false, "Paused");
    yield Math.max(1, due - performance.now());
  }
}

function* pick(text) {
  yield* add(text, "given", read(place, text));
  byId("status").replaceChildren("Added ", shown(text));
}

function setWriting(on, status = on ? "Writing…" : "Stopped") {
  if (on && !writing) schedule(writing = keepWriting());
  if (on) following = true;
  else writing = null;
  byId("start").textContent = on ? "Stop" : "Start";
  byId("status").textContent = status;
  document.body.classList.toggle("writing", on);
}

function reset() {
  setWriting(false, "");
  [jobs, primed, following, scrolledTo] = [[], null, true, 0];
  schedule(readPrime());
}

// The bars stay and only their contents change, so that the keyboard's focus is never lost.
const bars = Array.from({ length: BARS }, () => {
  const [symbol, fill, share] = ["symbol", "fill", "share"].map((name) => element("span", name));
  const button = element("button", "", symbol, " ", element("span", "track", fill), share);
  const bar = { item: element("li", "", button), button, symbol, fill, share, text: null };
  bar.item.hidden = true;
  button.onclick = () => {
    setWriting(false, "");
    following = true;
    schedule(pick(bar.text));
  };
  return bar;
});
const percent = (p) => (p < 0.0005 ? "<0.1%" : `${(100 * p).toFixed(1)}%`);
let frame = null, drawnOptions = null, following = true, scrolledTo = 0;

function requestDrawing() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    for (const id of ["text", "odds"]) byId(id).setAttribute("aria-busy", !primed);
    if (options.length && options !== drawnOptions) drawOdds(probabilities(drawnOptions = options));
    const box = byId("text"), end = box.scrollHeight - box.clientHeight;
    // Keep to the end of the text, unless the reader has scrolled back.
    if (box.scrollTop < Math.min(scrolledTo, end) - 2) following = false;
    else if (box.scrollTop > end - 60) following = true;
    if (following) box.scrollTop = end;
    scrolledTo = box.scrollTop;
  });
}

function drawOdds(odds) {
  bars.forEach((bar, rank) => {
    bar.item.hidden = rank >= odds.length;
    if (bar.item.hidden) return;
    const [text, p] = odds[rank];
    if (bar.text !== text) bar.symbol.replaceChildren(shown(bar.text = text));
    bar.fill.style.width = `${(100 * p) / odds[0][1]}%`;
    bar.share.textContent = percent(p);
  });
  const rest = odds.slice(BARS), total = percent(rest.reduce((sum, [, p]) => sum + p, 0));
  byId("rest").textContent = rest.length ? `${rest.length.toLocaleString("en")} more: ${total}` : "";
}

function showTemperature() {
  byId("degrees").textContent = byId("temperature").valueAsNumber.toFixed(2);
}

const stop = () => writing && setWriting(false);
byId("start").onclick = () => setWriting(!writing);
byId("clear").onclick = byId("prime").oninput = reset;
byId("label").onchange = () => {
  const was = writing;
  reset();
  if (was) setWriting(true);
};
byId("temperature").oninput = showTemperature;
byId("prime").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  setWriting(true);
};
byId("odds").addEventListener("focusin", stop); // bars that keep moving cannot be chosen from
byId("odds").onkeydown = (event) => {
  const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!move) return;
  event.preventDefault();
  bars[bars.findIndex(({ button }) => button === event.target) + move]?.button.focus();
};
addEventListener("keydown", (event) => event.key === "Escape" && stop());

byId("about").textContent = `${facts.cell.toUpperCase()} ${facts.layers.length}×${H}, `
  + `${counted(facts.parameters, "weight")}, made with tape`;
byId("odds").append(...bars.map(({ item }) => item));
if (facts.labels.length) {
  byId("labelling").hidden = false;
  byId("label").append(new Option("(none)", ""),
    ...facts.labels.map((label, index) => new Option(label.trim() || "(blank)", index)));
}
if (facts.lines) {
  document.body.classList.add("list");
  byId("text-name").textContent = "Items";
}
document.body.classList.toggle("words", hasWords);
showTemperature();
reset();
