// What the reader chose lives in the address, so a copied address and the Back button both lead to it again.
// Keys: at (a section), op, graph, box, q and marked (the search), and one for each chart with a choice of lines.
const address = {
  state: new URLSearchParams(location.hash.slice(1)),
  watchers: [],

  get(key) {
    return this.state.get(key);
  },

  // Calls `show` now, and whenever one of the keys changes.
  watch(keys, show) {
    this.watchers.push({ keys, show });
    show();
  },

  // A change to null removes the key.
  go(changes, { replace = false } = {}) {
    const next = new URLSearchParams(this.state);
    for (const [key, value] of Object.entries(changes)) {
      if (value === null) next.delete(key);
      else next.set(key, value);
    }
    if (String(next) === String(this.state)) return;
    const hash = `#${String(next).replaceAll("%3A", ":").replaceAll("%2C", ",")}`;
    // A sandboxed frame has no history of its own to write.
    unlessForbidden(() => history[replace ? "replaceState" : "pushState"](null, "", hash));
    this.arrive(next);
  },

  arrive(next) {
    const before = this.state;
    this.state = next;
    for (const { keys, show } of this.watchers) {
      if (keys.some((key) => before.get(key) !== next.get(key))) show();
    }
  },
};

addEventListener("popstate", () => address.arrive(new URLSearchParams(location.hash.slice(1))));
