const READABLE_SCALE = 1.25; // screen pixels for each point of the picture
const DRAG_THRESHOLD = 4;
const ZOOM_STEP = 1.4;
const KEY_STEP = 60; // screen pixels
const ARROWS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

// Shows one picture at a time, and pans and zooms it by moving its viewBox.
class Viewport {
  constructor() {
    this.node = html("div", { class: "viewport", tabindex: 0, role: "group", "aria-label": "Graph: arrows pan, + and - zoom" });
    this.pointers = new Map(); // where each pointer that is down was last seen
    this.node.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    this.node.addEventListener("pointerdown", (event) => this.onPress(event));
    this.node.addEventListener("keydown", (event) => this.onKey(event));
    addEventListener("pointermove", (event) => this.onMove(event));
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, (event) => this.pointers.delete(event.pointerId));
    new ResizeObserver(() => this.picture && this.apply()).observe(this.node);
  }

  show(picture, focus) {
    const { width, height } = picture.viewBox.baseVal;
    Object.assign(this, { picture, width, height });
    if (this.node.contains(document.activeElement)) this.node.focus({ preventScroll: true }); // its box is about to go
    this.node.replaceChildren(picture);
    this.fit();
    if (this.scale >= 0.8 * READABLE_SCALE) return;
    // Too tall to read whole: start at a readable size, on the marked box or else at the top.
    this.scale = Math.max(Math.min(READABLE_SCALE, this.node.clientWidth / width), focus ? Math.min(0.8, (0.95 * this.node.clientWidth) / focus.getBBox().width) : 0);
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

  pan(right, down) {
    [this.x, this.y] = [this.x - right / this.scale, this.y - down / this.scale];
    this.apply();
  }

  reveal(node) {
    const [box, frame] = [node.getBoundingClientRect(), this.node.getBoundingClientRect()];
    const [x, y] = this.pointAt(box.x + box.width / 2, box.y + box.height / 2);
    if (box.left < frame.left || box.right > frame.right) this.x = x;
    if (box.top < frame.top || box.bottom > frame.bottom) this.y = y;
    this.apply();
  }

  zoom(factor, [x, y] = [this.x, this.y]) {
    const scale = Math.min(8, Math.max(0.05, this.scale * factor));
    [this.x, this.y] = [x + ((this.x - x) * this.scale) / scale, y + ((this.y - y) * this.scale) / scale];
    this.scale = scale;
    this.apply();
  }

  // A plain wheel keeps scrolling the page. A pinch on a touchpad arrives as a wheel with ctrlKey.
  onWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const turn = Math.max(-50, Math.min(50, event.deltaY));
    this.zoom(Math.exp(-turn / 200), this.pointAt(event.clientX, event.clientY));
  }

  onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return; // the browser's own zoom and Back
    if (event.key === "Tab") return this.onTab(event);
    if (event.key in ARROWS) this.pan(...ARROWS[event.key].map((way) => way * KEY_STEP));
    else if (event.key === "+" || event.key === "=") this.zoom(ZOOM_STEP);
    else if (event.key === "-") this.zoom(1 / ZOOM_STEP);
    else if (event.key === "0") this.fit();
    else return;
    event.preventDefault();
  }

  // Goes from box to box, top down. Left to itself, the browser would scroll the page to a box outside the frame.
  onTab(event) {
    const boxes = [...this.picture.querySelectorAll(".node")].sort((a, b) => a.getBBox().y - b.getBBox().y);
    const next = boxes[boxes.indexOf(event.target) + (event.shiftKey ? -1 : 1)];
    if (!next) return;
    event.preventDefault();
    this.reveal(next);
    next.focus({ preventScroll: true });
  }

  onPress(event) {
    if (event.button) return;
    this.pointers.set(event.pointerId, [event.clientX, event.clientY]);
    this.dragging = this.pointers.size > 1;
  }

  // One pointer pans. Two also zoom, about the point between them.
  onMove(event) {
    const last = this.pointers.get(event.pointerId);
    const now = [event.clientX, event.clientY];
    if (!last || (!this.dragging && distance(last, now) < DRAG_THRESHOLD)) return;
    this.dragging = true;
    this.node.setPointerCapture(event.pointerId); // so that a drag does not end as a click on a box
    this.pointers.set(event.pointerId, now);
    this.pan((now[0] - last[0]) / this.pointers.size, (now[1] - last[1]) / this.pointers.size);
    const other = [...this.pointers.values()].find((point) => point !== now);
    if (!other || !distance(last, other)) return;
    this.zoom(distance(now, other) / distance(last, other), this.pointAt((now[0] + other[0]) / 2, (now[1] + other[1]) / 2));
  }
}

function distance([x1, y1], [x2, y2]) {
  return Math.hypot(x2 - x1, y2 - y1);
}
