// Links to a comparison, and the keys that Gradio's fields lack.
document.addEventListener("click", async (event) => {
  const link = event.target.closest?.(".tfx-share a");
  if (!link) return;
  event.preventDefault();
  history.replaceState(history.state, "", link.href);
  const said = link.parentElement.querySelector("output");
  try {
    await navigator.clipboard.writeText(link.href);
    said.value = "Copied.";
  } catch {
    // Browsers give the clipboard only to pages on HTTPS or loopback.
    said.value = "Copy it from the address bar.";
  }
});

// A link that is pasted over this page's own address changes only the part after the `#`.
addEventListener("hashchange", () => location.hash.includes("=") && location.reload());

// In a field of several lines, Enter starts a line, and Gradio submits only on Shift+Enter.
document.addEventListener("keydown", (event) => {
  const isChord = event.key === "Enter" && (event.ctrlKey || event.metaKey);
  if (!isChord || !event.target.matches("textarea")) return;
  event.preventDefault();
  const shifted = { key: "Enter", shiftKey: true, bubbles: true, cancelable: true };
  event.target.dispatchEvent(new KeyboardEvent("keypress", shifted));
});
