// The tooltip, the white-space switch and the drawing of long texts. Listeners are on the document,
// since the web app replaces the fragments. Text goes into the tooltip as text nodes only.
const parsed = new WeakMap();
let tooltip;
// The span that the tooltip is for.
let anchor;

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
  const row = element("div", "", ...(count ? tokens : ["no token"]));
  row.dir = "auto";
  return [element("b", "", role), row];
}

function show(event) {
  const span = event.target.closest?.(".tfx-text [data-tip]");
  if (!span) return hide();
  if (!tooltip) {
    tooltip = document.body.appendChild(element("div", "tfx tfx-tooltip"));
    tooltip.setAttribute("role", "tooltip");
  }
  if (span !== anchor) {
    const { roles, tips } = tipsOf(span.closest(".tfx-text"));
    tooltip.replaceChildren(...tips[span.dataset.tip].flatMap((tip, i) => side(roles[i], tip)));
    anchor = span;
  }
  place(event.clientY);
}

function place(pointerY) {
  // A span that wraps has a box on each line.
  const boxes = [...anchor.getClientRects()];
  const box = boxes.find((one) => one.bottom >= pointerY) ?? boxes[0];
  const frame = anchor.closest(".tfx-text").getBoundingClientRect();
  tooltip.hidden =
    !box || box.bottom < Math.max(frame.top, 0) || box.top > Math.min(frame.bottom, innerHeight);
  if (tooltip.hidden) return;
  const { width, height } = tooltip.getBoundingClientRect();
  const left = Math.min(box.left, document.documentElement.clientWidth - width - 8);
  const top = box.bottom + height + 14 < innerHeight ? box.bottom + 6 : box.top - height - 6;
  tooltip.style.translate = `${Math.max(left, 8)}px ${Math.max(top, 8)}px`;
}

function hide() {
  if (tooltip) tooltip.hidden = true;
  anchor = undefined;
}

// Unlike `pointerover`, these do not fire when Tab scrolls the text under a resting pointer.
document.addEventListener("pointermove", show);
document.addEventListener("pointerdown", show);
document.addEventListener("focusin", show);
document.addEventListener("focusout", ({ target }) => target === anchor && hide());
document.addEventListener("scroll", () => (anchor?.matches(":focus") ? place() : hide()), true);
document.addEventListener("keydown", (event) => event.key === "Escape" && hide());
document.addEventListener("change", ({ target }) => {
  if (target.matches(".tfx-reveal")) document.body.classList.toggle("tfx-revealed", target.checked);
});

// Only the blocks near the view hold their elements. CSS's `content-visibility` would do that too,
// but on a page that uses it, Chromium takes seconds over each selection in a long text field.
const watched = new WeakSet();

function draw({ target: block, isIntersecting }) {
  if (isIntersecting === block.childElementCount > 0) return;
  // The server wrote this markup, and escaped the text in it.
  if (isIntersecting) block.innerHTML = block.dataset.elements;
  else if (!isInUse(block)) block.replaceChildren(block.textContent);
}

function isInUse(block) {
  const { anchorNode, focusNode } = getSelection();
  return [anchorNode, focusNode, document.activeElement].some((node) => block.contains(node));
}

function watchTexts() {
  for (const text of document.querySelectorAll(".tfx-text")) {
    if (watched.has(text)) continue;
    watched.add(text);
    const options = { root: text, rootMargin: "100% 0px" };
    const observer = new IntersectionObserver((entries) => entries.forEach(draw), options);
    for (const block of text.querySelectorAll("[data-elements]")) observer.observe(block);
  }
}

watchTexts();
new MutationObserver(() => {
  if (anchor && !anchor.isConnected) hide();
  watchTexts();
}).observe(document.body, { childList: true, subtree: true });
