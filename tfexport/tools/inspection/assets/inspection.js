// Reads a heat map's cell out above the map, for the pointer, a finger or the arrow keys.
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

function choose(map, cell) {
  map.querySelector(".chosen")?.classList.remove("chosen");
  cell.classList.add("chosen");
  const [first, second, value] = cell.title.split("\n");
  const word = (text) => Object.assign(document.createElement("bdi"), { textContent: text });
  const parts = value ? [word(first), " and ", word(second), `: ${value}`] : ["The same text."];
  map.previousElementSibling.replaceChildren(...parts);
}

function point({ target }) {
  const cell = target.closest?.(".tfx-heat td:not(.corner)");
  if (cell && !cell.matches(".chosen")) choose(cell.closest(".tfx-heat"), cell);
}

document.addEventListener("pointermove", point);
document.addEventListener("pointerdown", point);
document.addEventListener("keydown", (event) => {
  const map = event.target.closest?.(".tfx-heat");
  const move = MOVES[event.key];
  if (!map || !move) return;
  event.preventDefault();
  const { rows } = map.querySelector("table");
  const chosen = map.querySelector(".chosen");
  // The first row and the first column hold the labels.
  const within = (index) => Math.min(Math.max(index, 1), rows.length - 1);
  const row = rows[chosen ? within(chosen.parentElement.rowIndex + move[0]) : 1];
  const cell = row.cells[chosen ? within(chosen.cellIndex + move[1]) : 2];
  choose(map, cell);
  // Those labels stay in place, and would cover a cell that is scrolled only just into the box.
  map.style.scrollPadding = `${rows[0].offsetHeight}px 0 0 ${row.cells[0].offsetWidth}px`;
  cell.scrollIntoView({ block: "nearest", inline: "nearest" });
});
