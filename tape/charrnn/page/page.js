// The controls and the bars, and the jobs that they start.

const BARS = 12;
const LONGEST_RUN = 10000; // characters, after which Start must be pressed again
const PACE = facts.lines ? 20 : 10; // milliseconds from one symbol to the next
const SLICE = 8; // milliseconds of work before the browser gets its turn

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
let prime, primed, place, options = [], length, random;
let hasGrown = false; // whether the passage or the item is more than its prime
let writing = null, priming = null; // the job that writes, if it is to go on; the one that primes

// A model with words may spell one out, or stop after what could be the start of one. So the odds
// that it draws from need not be those of the text as it stands. To show those, what was drawn
// since the place `settled` is read again. Drawing keeps its own way, so that a seed repeats.
let settled, unread = "", shownOptions = [];

function* settle() {
  if (!unread) return;
  [settled, unread] = [yield* read(settled, unread), ""];
  shownOptions = yield* choices(settled);
}

function beginText(keepsLast) {
  openText(keepsLast);
  write(prime, "given");
  [place, settled, unread, length, hasGrown] = [primed, primed, "", [...prime].length, false];
}

// Add text, which leads to the place `next`.
function* add(text, className, next) {
  const room = facts.lines ? facts.longest - length : Infinity, characters = [...text];
  const isEnd = facts.lines && text === "\n";
  if (!isEnd) write(characters.slice(0, room).join(""), className);
  [length, hasGrown] = [length + characters.length, true];
  if (isEnd || characters.length >= room) beginText(true);
  else {
    place = yield* next;
    if (hasWords && className === "drawn") unread += text;
    else settled = place;
  }
  shownOptions = options = yield* choices(place);
}

function* addDrawn() {
  const { text, id, from } = draw(options, byId("temperature").valueAsNumber, random);
  yield* add(text, "drawn", feed(from, [id]));
  return text;
}

function* finishItem() {
  if (!facts.lines || !hasGrown) return;
  byId("status").textContent = "Finishing the item…";
  while (hasGrown) yield* addDrawn();
  byId("status").textContent = writing ? "Writing…" : "Stopped";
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
  prime = (facts.lines ? known.slice(0, facts.longest) : known).join("");
  const label = byId("label").value;
  primed = yield* read(yield* begin(label ? Number(label) : null), prime);
  shownOptions = options = yield* choices(primed);
  const seed = byId("seed").value.trim(), chosen = String(Math.floor(Math.random() * 1e6));
  byId("chosen-seed").textContent = seed ? "" : chosen;
  random = generator(seed || chosen);
  beginText(hasGrown);
  priming = null;
}

function* keepWriting() {
  for (let count = 0; writing === jobs[0]; ) {
    const due = performance.now() + PACE;
    const text = yield* addDrawn(), isNewItem = !hasGrown;
    count += text.length + (isNewItem ? prime.length : 0);
    if (count >= LONGEST_RUN && (isNewItem || !facts.lines)) setWriting(false, "Paused");
    yield Math.max(1, due - performance.now());
  }
}

function* pick(text) {
  yield* settle();
  yield* add(text, "given", read(settled, text));
  byId("status").replaceChildren("Added ", shown(text));
}

function setWriting(on, status = on ? "Writing…" : "Stopped") {
  if (on && !writing) schedule(writing = keepWriting());
  if (!on && writing) schedule(settle());
  if (on) following = true;
  else writing = null;
  byId("start").textContent = on ? "Stop" : "Start";
  byId("status").textContent = status;
  document.body.classList.toggle("writing", on);
}

function stop() {
  if (!writing) return;
  schedule(finishItem());
  setWriting(false);
}

// Begin again from the prime, the label and the seed. What has been written stays.
function restart() {
  setWriting(false, "");
  jobs = jobs.slice(0, jobs[0] === priming ? 0 : 1); // any other job ends the step that it is in
  following = true;
  schedule(finishItem());
  schedule(priming = readPrime());
}

function clear() {
  [jobs, writing, hasGrown, scrolledTo] = [[], null, false, 0];
  box.replaceChildren();
  restart();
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
let frame = null, drawnOptions = null, following = true, scrolledTo = 0;

function requestDrawing() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    for (const id of ["text", "odds"]) byId(id).setAttribute("aria-busy", priming !== null);
    if (shownOptions.length && shownOptions !== drawnOptions) {
      drawOdds(probabilities(drawnOptions = shownOptions));
    }
    if (facts.lines) byId("text-name").textContent = counted(itemCount(), "item");
    const end = box.scrollHeight - box.clientHeight;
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

byId("start").onclick = () => (writing ? stop() : setWriting(true));
byId("clear").onclick = clear;
byId("copy").onclick = () => (byId("status").textContent = copyText());
byId("prime").oninput = byId("seed").oninput = restart;
byId("label").onchange = () => {
  const was = writing;
  restart();
  if (was) setWriting(true);
};
byId("temperature").oninput = showTemperature;
byId("prime").onkeydown = byId("seed").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  setWriting(true);
};
// Bars that keep moving cannot be chosen from. The item stays open, for the reader to go on with.
byId("odds").addEventListener("focusin", () => writing && setWriting(false));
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
  byId("label").append(new Option("(none)", ""));
  facts.labels.forEach((label, index) => byId("label").append(new Option(label.trim() || "(blank)", index)));
}
document.body.classList.toggle("list", facts.lines);
document.body.classList.toggle("words", hasWords);
showTemperature();
restart();
