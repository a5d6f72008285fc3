// What the pages about a model share: reading its arrays, and showing its symbols and odds.

const NAMES = new Map([[" ", "space"], ["\t", "tab"], ["\n", "new line"]]);
if (facts.lines) NAMES.set("\n", "end").set("\u2028", "new line");

const percent = (p) => (p < 0.0005 ? "<0.1%" : `${(100 * p).toFixed(1)}%`);
const toBytes = (text) => Array.from(new TextEncoder().encode(text), (b) => String.fromCharCode(b));
const isUnseen = (symbol) => /^[\p{C}\p{Z}\p{DI}\u2800]$/u.test(symbol);

function unpack(base64, Type = Float32Array) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Type(bytes.buffer);
}

// A name for a symbol that would not show as it is, or else undefined.
function nameOf(symbol) {
  const hex = symbol.codePointAt(0).toString(16).toUpperCase();
  if (NAMES.has(symbol)) return NAMES.get(symbol);
  if (facts.bytes) return /^[^!-~]$/.test(symbol) ? `0x${hex.padStart(2, "0")}` : undefined;
  if (isUnseen(symbol)) return `U+${hex.padStart(4, "0")}`;
}

function shown(symbol) {
  const name = nameOf(symbol);
  return name ? element("span", "keycap", name) : element("bdi", "", symbol.replace(/^\p{M}/u, "◌$&"));
}
