// `data.graphs` has the whole graphs, and then the insides of folds; `opens` is such a fold's graph and box.
const GRAPH_HELP = "Click a box for details or a 3-D box to open it. Drag or use the arrow keys to pan; pinch, Ctrl+scroll or + and - zoom.";

function currentGraph() {
  return data.graphs[Number(address.get("graph"))] ?? data.graphs[0];
}

function showGraph(graph) {
  address.go({ graph: data.graphs.indexOf(graph) || null, box: null, at: "graph" });
}

function leaveFold() {
  const { opens } = currentGraph();
  if (opens) showGraph(data.graphs[opens[0]]);
}

// From the whole graph down to this one.
function nesting(graph) {
  return graph.opens ? [...nesting(data.graphs[graph.opens[0]]), graph] : [graph];
}

function pictureOf(graph) {
  const index = data.graphs.indexOf(graph);
  const picture = document.querySelectorAll("#pictures template")[index].content.querySelector("svg").cloneNode(true);
  graph.boxes.forEach((box, at) => {
    const inside = data.graphs.find(({ opens }) => opens && opens[0] === index && opens[1] === at);
    const node = fill(picture.querySelector(`#box-${at}`), { role: "button", "aria-label": box.title }, []);
    node.classList.toggle("opens", Boolean(inside));
    onActivate(node, () => (inside ? showGraph(inside) : address.go({ box: at, op: null, at: "graph" })));
    node.tabIndex = -1; // the viewport moves the focus
  });
  return picture;
}

function graphFooter(graph) {
  const swatch = (fill) => svg("rect", { x: 1, y: 1, width: 20, height: 10, fill, stroke: "var(--line)" });
  return [
    legendOf(graph.legend.map(([fill, , meaning]) => [swatch(fill), meaning])),
    html("p", { class: "faint" }, prose(`${graph.caption}. ${GRAPH_HELP}`)),
  ];
}

function graphsBlock() {
  const viewport = new Viewport();
  const footer = html("div");
  const trail = html("div", { class: "trail" });
  const whole = data.graphs.filter((graph) => !graph.opens);
  const tabs = whole.map((graph) => button(graph.title, () => showGraph(graph)));
  let shown;

  function open() {
    const [left, graph] = [shown, currentGraph()];
    const picture = pictureOf((shown = graph));
    const levels = nesting(graph);
    tabs.forEach((tab, at) => tab.setAttribute("aria-pressed", whole[at] === levels[0]));
    const outer = levels.slice(0, -1).map((level) => [button(level.title, () => showGraph(level), { class: "op-link" }), " › "]);
    trail.replaceChildren(graph.opens ? html("span", {}, outer, html("strong", {}, graph.title)) : "");
    footer.replaceChildren(...graphFooter(graph));
    // On the way out of a fold, the reader looks for that fold.
    const cameFrom = left && nesting(left).find(({ opens }) => opens && data.graphs[opens[0]] === graph);
    viewport.show(picture, picture.querySelector(`#box-${cameFrom ? cameFrom.opens[1] : graph.focus}`));
  }

  function select() {
    for (const node of viewport.node.querySelectorAll(".node")) {
      if (node.classList.toggle("selected", node.id === `box-${address.get("box")}`)) viewport.reveal(node);
    }
  }

  // Once the viewport is on the page and has a size.
  queueMicrotask(() => {
    address.watch(["graph"], open);
    address.watch(["graph", "box"], select);
  });
  const zoom = [
    button("−", () => viewport.zoom(1 / ZOOM_STEP), { "aria-label": "Zoom out" }),
    button("+", () => viewport.zoom(ZOOM_STEP), { "aria-label": "Zoom in" }),
    button("Fit", () => viewport.fit()),
  ];
  return [html("div", { class: "toolbar" }, tabs, html("span", { class: "grow" }), zoom), trail, viewport.node, footer];
}
