// What a reload must not lose, links to a comparison, and the keys that Gradio's fields lack.
window.tfx = (() => {
  const KEY = "tfexport";
  let kept = {};
  let isRestored = false;
  try {
    kept = JSON.parse(sessionStorage.getItem(KEY)) ?? {};
  } catch {
    // The browser's settings may forbid storage.
  }
  // A link that this page put into the address bar holds less than what the page has stored.
  const link = location.hash.includes("=") && location.hash !== kept.ownLink ? location.hash : "";
  // Gradio selects its first tab as the page starts, which stores that one.
  const firstTab = (!link && kept.tab) || "diff";

  function keep(changes) {
    kept = { ...kept, ...changes };
    try {
      sessionStorage.setItem(KEY, JSON.stringify(kept));
    } catch {
      // A text may be larger than the storage. An older one must not come back in its place.
      sessionStorage.removeItem(KEY);
    }
  }

  function showLink(fragment) {
    history.replaceState(history.state, "", location.pathname + location.search + fragment);
    keep({ ownLink: fragment });
  }

  return {
    link,
    showLink,
    store(names, values) {
      if (!isRestored) return;
      keep({ fields: Object.fromEntries(names.map((name, i) => [name, values[i]])) });
      showLink("");
    },
    restore(names, values) {
      isRestored = true;
      // The server fills a link's fields in, and its answer may come first.
      if (link) return names.map(() => ({ __type__: "update" }));
      return names.map((name, i) => (name in (kept.fields ?? {}) ? kept.fields[name] : values[i]));
    },
    storeTab: (tab) => keep({ tab }),
    restoreTab: () => ({ __type__: "update", selected: firstTab }),
    // A run makes any link in the address bar out of date. This returns the time of its click.
    clicked() {
      showLink("");
      return performance.now();
    },
  };
})();

document.addEventListener("click", async (event) => {
  const link = event.target.closest?.(".tfx-share a");
  if (!link) return;
  event.preventDefault();
  tfx.showLink(link.hash);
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
