// The tooltip and the white-space switch. Listeners are on the document, since the web app
// replaces the fragments. Text goes into the tooltip as text nodes only.
const parsed = new WeakMap();
let tooltip;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function tipsOf(text) {
  // The web app may keep the element and change its attribute.
  const source = text.dataset.tips;
  if (parsed.get(text)?.source !== source) parsed.set(text, { source, ...JSON.parse(source) });
  return parsed.get(text);
}

function side(role, [count, pieces, ids]) {
  const tokens = pieces.map((piece, i) =>
    element("span", "tfx-piece", piece, element("small", "", String(ids[i]))));
  if (count > pieces.length) tokens.push(`and ${count - pieces.length} more`);
  return [element("b", "", role), element("div", "", ...(count ? tokens : ["no token"]))];
}

function show(event) {
  const span = event.target.closest?.(".tfx-text [data-tip]");
  if (!span) return hide();
  const { roles, tips } = tipsOf(span.closest(".tfx-text"));
  if (!tooltip) {
    tooltip = document.body.appendChild(element("div", "tfx tfx-tooltip"));
    tooltip.setAttribute("role", "tooltip");
  }
  tooltip.replaceChildren(...tips[span.dataset.tip].flatMap((tip, i) => side(roles[i], tip)));
  tooltip.hidden = false;
  // A span that wraps has a box on each line.
  const boxes = [...span.getClientRects()];
  const box = boxes.find((one) => one.bottom >= event.clientY) ?? boxes[0];
  const { width, height } = tooltip.getBoundingClientRect();
  const left = Math.min(box.left, document.documentElement.clientWidth - width - 8);
  const top = box.bottom + height + 14 < innerHeight ? box.bottom + 6 : box.top - height - 6;
  tooltip.style.translate = `${Math.max(left, 8)}px ${Math.max(top, 8)}px`;
}

function hide() {
  if (tooltip) tooltip.hidden = true;
}

document.addEventListener("pointerover", show);
document.addEventListener("focusin", show);
document.addEventListener("scroll", hide, true);
document.addEventListener("keydown", (event) => event.key === "Escape" && hide());
document.addEventListener("change", ({ target }) => {
  if (target.matches(".tfx-reveal")) document.body.classList.toggle("tfx-revealed", target.checked);
});
