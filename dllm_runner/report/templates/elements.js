"use strict";

/** Strings among the children become text nodes, so what a model wrote is never read as markup. */
function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

const byId = (id) => document.getElementById(id);
const unpacked = new Map();

/** The data is in gzipped parts (see sample_data.py), and a part is opened only when it is needed. */
function unpack(id) {
  if (!unpacked.has(id)) {
    const text = atob(byId(id).textContent);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    unpacked.set(id, new Response(stream).json());
  }
  return unpacked.get(id);
}

const section = (title, ...content) => element("section", {}, element("h4", {}, title), ...content);
const textSection = (title, text) => section(title, element("pre", {}, text));

function table(columns, rows) {
  const line = (name, cells) => element("tr", {}, ...cells.map((cell) => element(name, {}, cell)));
  return element("table", {}, line("th", columns), ...rows.map((cells) => line("td", cells)));
}
