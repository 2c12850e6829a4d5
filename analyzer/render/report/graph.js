const READABLE_SCALE = 1.25; // screen pixels for each point of the picture
const DRAG_THRESHOLD = 4;

// Shows one picture at a time, and pans and zooms it by moving its viewBox.
class Viewport {
  constructor() {
    this.node = html("div", { class: "viewport" });
    this.node.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    this.node.addEventListener("pointerdown", (event) => this.onPress(event));
    new ResizeObserver(() => this.picture && this.apply()).observe(this.node);
  }

  show(picture, focus) {
    const { width, height } = picture.viewBox.baseVal;
    Object.assign(this, { picture, width, height });
    this.node.replaceChildren(picture);
    this.fit();
    if (this.scale >= 0.8 * READABLE_SCALE) return;
    // Too tall to read whole: start at a readable size, on the marked box or else at the top.
    this.scale = Math.max(Math.min(READABLE_SCALE, this.node.clientWidth / width), focus ? 0.8 : 0);
    this.apply();
    const half = this.node.clientHeight / this.scale / 2;
    if (focus) {
      const box = focus.getBoundingClientRect();
      const [x, y] = this.pointAt(box.x + box.width / 2, box.y + box.height / 2);
      if (width * this.scale > this.node.clientWidth + 1) this.x = x;
      this.y = y;
    }
    this.y = focus ? Math.max(half, Math.min(this.y, height - half)) : half;
    this.apply();
  }

  fit() {
    this.scale = Math.min(this.node.clientWidth / this.width, this.node.clientHeight / this.height, 1.6);
    [this.x, this.y] = [this.width / 2, this.height / 2];
    this.apply();
  }

  apply() {
    const [width, height] = [this.node.clientWidth / this.scale, this.node.clientHeight / this.scale];
    if (width && height) this.picture.setAttribute("viewBox", [this.x - width / 2, this.y - height / 2, width, height].join(" "));
  }

  pointAt(clientX, clientY) {
    const frame = this.node.getBoundingClientRect();
    return [
      this.x + (clientX - frame.x - frame.width / 2) / this.scale,
      this.y + (clientY - frame.y - frame.height / 2) / this.scale,
    ];
  }

  zoom(factor, [x, y] = [this.x, this.y]) {
    const scale = Math.min(8, Math.max(0.05, this.scale * factor));
    [this.x, this.y] = [x + ((this.x - x) * this.scale) / scale, y + ((this.y - y) * this.scale) / scale];
    this.scale = scale;
    this.apply();
  }

  // A plain wheel keeps scrolling the page. A pinch arrives as a wheel with ctrlKey.
  onWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const turn = Math.max(-50, Math.min(50, event.deltaY));
    this.zoom(Math.exp(-turn / 200), this.pointAt(event.clientX, event.clientY));
  }

  onPress(press) {
    if (press.button) return;
    const [x, y] = [this.x, this.y];
    const released = new AbortController();
    const whilePressed = { signal: released.signal };
    const move = (event) => {
      const [right, down] = [event.clientX - press.clientX, event.clientY - press.clientY];
      if (Math.hypot(right, down) < DRAG_THRESHOLD) return;
      this.node.setPointerCapture(event.pointerId); // so that a drag does not end as a click on a box
      [this.x, this.y] = [x - right / this.scale, y - down / this.scale];
      this.apply();
    };
    window.addEventListener("pointermove", move, whilePressed);
    for (const end of ["pointerup", "pointercancel"]) window.addEventListener(end, () => released.abort(), whilePressed);
  }
}

function pictureOf(graph, index) {
  const picture = document.querySelectorAll("#pictures template")[index].content.querySelector("svg").cloneNode(true);
  picture.querySelectorAll("title").forEach((title) => title.remove());
  graph.boxes.forEach((box, at) => {
    const node = picture.querySelector(`#box-${at}`);
    onActivate(node, () => {
      select(node);
      showDetails(boxDetails(box));
    });
  });
  return picture;
}

function graphsBlock({ graphs }) {
  const viewport = new Viewport();
  const footer = html("div");
  const button = (label, click, name = label) => html("button", { type: "button", click, "aria-label": name }, label);
  const tabs = graphs.map((graph, index) => button(graph.title, () => open(index)));

  function open(index) {
    const graph = graphs[index];
    const picture = pictureOf(graph, index);
    const swatch = (fill) => svg("rect", { x: 1, y: 1, width: 20, height: 10, fill, stroke: "var(--line)" });
    tabs.forEach((tab, at) => tab.setAttribute("aria-pressed", at === index));
    footer.replaceChildren(
      legendOf(graph.legend.map(([fill, , meaning]) => [swatch(fill), meaning])),
      html("p", { class: "faint" }, prose(`${graph.caption}. Click a box for details, drag to pan, Ctrl+scroll to zoom.`)),
    );
    viewport.show(picture, picture.querySelector(`#box-${graph.focus}`));
  }

  queueMicrotask(() => open(0)); // once the viewport is on the page and has a size
  const zoom = [
    button("−", () => viewport.zoom(1 / 1.4), "Zoom out"),
    button("+", () => viewport.zoom(1.4), "Zoom in"),
    button("Fit", () => viewport.fit()),
  ];
  return [html("div", { class: "toolbar" }, tabs, html("span", { class: "grow" }), zoom), viewport.node, footer];
}
