"use strict";

/** Strings among the children become text nodes, so what a model wrote is never read as markup. */
function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function table(columns, rows) {
  const line = (name, cells) => element("tr", {}, ...cells.map((cell) => element(name, {}, cell)));
  return element("table", {}, line("th", columns), ...rows.map((cells) => line("td", cells)));
}
