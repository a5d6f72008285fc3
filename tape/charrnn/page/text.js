// The text on the page: a `.line` for each line or item, and what copying gives.

const box = byId("text");
let firstLine = null; // of the passage or the item that is being written
let decoder;

const newLine = () => box.appendChild(Object.assign(element("div", "line"), { dir: "auto" }));

// Begin a passage or an item, under all that is there or else in place of the last one.
function openText(keepsLast) {
  while (!keepsLast && firstLine?.isConnected) box.lastChild.remove();
  firstLine = newLine();
  firstLine.classList.toggle("fresh", !facts.lines && box.childElementCount > 1);
  decoder = new TextDecoder("utf-8", { ignoreBOM: true });
}

function write(text, className) {
  if (facts.bytes) {
    text = decoder.decode(Uint8Array.from(text, (byte) => byte.charCodeAt(0)), { stream: true });
  }
  text.split("\n").forEach((part, index) => {
    const line = index ? newLine() : box.lastChild;
    if (!part) return;
    if (line.lastChild?.className !== className) line.append(element("span", className, ""));
    line.lastChild.firstChild.appendData(facts.lines ? part.replaceAll("\u2028", "\n") : part);
  });
}

const itemCount = () => Math.max(0, box.childElementCount - 1); // the last is not yet whole

// A browser would drop the empty lines. An item stays on one line, as `tape sample` prints it.
function textIn(range) {
  return [...box.children].filter((line) => range.intersectsNode(line)).map((line, index) => {
    const part = new Range();
    part.selectNodeContents(line);
    if (line.contains(range.startContainer)) part.setStart(range.startContainer, range.startOffset);
    if (line.contains(range.endContainer)) part.setEnd(range.endContainer, range.endOffset);
    const gap = index && line.classList.contains("fresh") ? "\n" : "";
    return gap + part.toString().replaceAll("\n", "\\n");
  }).join("\n");
}

document.addEventListener("copy", (event) => {
  const range = getSelection().rangeCount ? getSelection().getRangeAt(0) : null;
  if (!range || range.collapsed || !box.contains(range.commonAncestorContainer)) return;
  event.clipboardData.setData("text/plain", textIn(range));
  event.preventDefault();
});

function selectText(lines = box.childElementCount) {
  getSelection().setBaseAndExtent(box, 0, box, lines);
}

// Copy the text, or the whole items, and say how that went. Unlike `navigator.clipboard`,
// `execCommand` also works on a page that is served without HTTPS.
function copyText() {
  if (facts.lines ? !itemCount() : !box.textContent) return "Nothing to copy yet";
  selectText(facts.lines ? itemCount() : undefined);
  if (!document.execCommand("copy")) return "Selected: now copy it";
  getSelection().removeAllRanges();
  return "Copied";
}

box.onkeydown = (event) => {
  if (event.key !== "a" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  selectText();
};
