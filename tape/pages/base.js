"use strict";
// The page's data, and helpers. Users' text reaches a page only as text nodes and as attributes.

const byId = (id) => document.getElementById(id);
const facts = JSON.parse(byId("facts").textContent);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function button(className, onclick, ...children) {
  return Object.assign(element("button", className, ...children), { onclick });
}
