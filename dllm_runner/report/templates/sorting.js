"use strict";

/** A click on a heading sorts by that column, the best score first. Another click reverses it. Empty cells stay last. */
function sortBy(heading) {
  const table = heading.closest("table");
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = direction > 0 ? "ascending" : "descending";

  function compare(...rows) {
    const [a, b] = rows.map((row) => row.cells[heading.cellIndex]);
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
    if (a.dataset.rank) return direction * (a.dataset.rank - b.dataset.rank);
    return direction * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  }
  table.tBodies[0].append(...[...table.tBodies[0].rows].sort(compare));
}

for (const heading of document.querySelectorAll(".sortable th")) heading.onclick = () => sortBy(heading);
