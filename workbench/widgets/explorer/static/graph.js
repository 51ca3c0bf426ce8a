// One graph, laid out by dagre, with pan, zoom and folds. Only the boxes that are not folded away are ever laid out.

const WIDTH = 146;
const HEIGHT = 32;
const SIGNS = { added: "+", removed: "−", changed: "~" };

class Pane {
  constructor(title, onselect) {
    this.onselect = onselect;
    this.graph = { boxes: [], folds: [] };
    this.marks = [];
    this.opened = new Set();
    this.camera = null;
    this.selected = null;
    this.scene = svg("g");
    const help = "Arrow keys move between nodes, Enter opens one, and plus and minus zoom.";
    this.canvas = svg("svg", { tabindex: 0, role: "listbox", "aria-label": `${title}. ${help}` }, this.scene);
    this.heading = html("span", { class: "wb-heading" });
    const tools = [
      button("−", () => this.zoom(0.8), { "aria-label": `Zoom out of ${title}` }),
      button("+", () => this.zoom(1.25), { "aria-label": `Zoom in to ${title}` }),
      button("Fit", () => this.fit(), { "aria-label": `Fit ${title}` }),
      button("Fold", () => this.refold(), { "aria-label": `Fold ${title} again` }),
    ];
    this.element = html("section", { class: "wb-pane", "aria-label": title }, html("header", {}, this.heading, tools), this.canvas);
    this.listen();
    new ResizeObserver(() => this.look()).observe(this.canvas);
  }

  show(graph, marks, heading) {
    const isNew = graph.key !== this.graph.key;
    Object.assign(this, { graph, marks });
    this.heading.textContent = heading;
    if (isNew) {
      this.selected = null;
      this.opened.clear();
      this.layOut();
    }
    this.draw();
  }

  // The things on show, in running order: boxes, and folds that are closed.
  visible(start = 0, stop = this.graph.boxes.length, folds = this.graph.folds) {
    const items = [];
    const boxesUpTo = (end) => {
      for (; start < end; start++) items.push({ start, stop: start + 1 });
    };
    for (const fold of folds) {
      boxesUpTo(fold.start);
      items.push(...(this.opened.has(fold) ? this.visible(fold.start, fold.stop, fold.inside) : [{ ...fold, fold }]));
      start = fold.stop;
    }
    boxesUpTo(stop);
    return items;
  }

  layOut() {
    this.items = this.visible();
    this.itemOf = new Int32Array(this.graph.boxes.length);
    const layout = new dagre.graphlib.Graph().setGraph({ nodesep: 14, ranksep: 14, edgesep: 12, ranker: "tight-tree" });
    this.items.forEach((item, at) => {
      this.itemOf.fill(at, item.start, item.stop);
      layout.setNode(`${at}`, Object.assign(item, { width: item.fold ? WIDTH + 36 : WIDTH, height: HEIGHT }));
    });
    this.graph.boxes.forEach(([, , , sources], box) => {
      const ends = sources.map((source) => [this.itemOf[source], this.itemOf[box]]);
      for (const [from, to] of ends) if (from !== to) layout.setEdge(`${from}`, `${to}`, {});
    });
    dagre.layout(layout);
    this.size = layout.graph();
    this.paths = layout.edges().map((edge) => layout.edge(edge).points.map(({ x, y }) => `${x},${y}`).join("L"));
  }

  draw() {
    this.drawn = this.items.map((item) => this.drawItem(item));
    this.scene.replaceChildren(svg("path", { class: "wb-edges", d: this.paths.map((path) => `M${path}`).join("") }), ...this.drawn);
    this.highlight();
    this.look();
  }

  drawItem(item) {
    let [role, name, title] = this.graph.boxes[item.start];
    let change = this.marks[item.start][0];
    if (item.fold) {
      const inside = this.marks.slice(item.start, item.stop).map(([each]) => each);
      const counts = Object.entries(SIGNS).map(([kind, sign]) => [sign, inside.filter((each) => each === kind).length]);
      const changes = counts.filter(([, count]) => count).map((pair) => pair.join(""));
      [role, title, name, change] = ["fold", `▸ ${item.label}`, [`${inside.length} nodes`, ...changes].join("  "), ""];
    }
    const label = [title, name, change].filter(Boolean).join(", ");
    const place = `translate(${item.x - item.width / 2},${item.y - HEIGHT / 2})`;
    const id = `wb-${Math.random().toString(36).slice(2)}`;
    return svg(
      "g",
      { id, class: `wb-box wb-${role} wb-${change || "same"}`, transform: place, role: "option", "aria-label": label, onclick: () => this.dragged || this.activate(item) },
      svg("title", {}, label),
      svg("rect", { width: item.width, height: HEIGHT, rx: role === "input" || role === "output" ? HEIGHT / 2 : 4 }),
      svg("text", { x: item.width / 2, y: 14, class: "wb-operator" }, `${SIGNS[change] ?? ""} ${shortened(title, item.fold ? 27 : 19)}`),
      svg("text", { x: item.width / 2, y: 26, class: "wb-name" }, shortened(name, item.fold ? 32 : 25)),
    );
  }

  activate(item) {
    if (!item.fold) return this.onselect(this, item.start);
    this.opened.add(item.fold);
    this.layOut();
    this.draw();
    this.select(item.start, false);
  }

  refold() {
    this.opened.clear();
    this.layOut();
    this.camera = null;
    this.draw();
  }

  // Marks a box, and brings it into view if it is not.
  select(box, unfold = true) {
    this.selected = box;
    if (box != null && unfold && this.items[this.itemOf[box]].fold) {
      const around = (folds) => folds.find(({ start, stop }) => start <= box && box < stop);
      for (let fold = around(this.graph.folds); fold; fold = around(fold.inside)) this.opened.add(fold);
      this.layOut();
      this.draw();
    }
    this.highlight();
    if (box == null || !this.camera) return;
    const item = this.items[this.itemOf[box]];
    const [width, height] = this.extent();
    if (Math.abs(item.x - this.camera.x) > (width - item.width) / 2) this.camera.x = item.x;
    if (item.y < this.camera.top + HEIGHT || item.y > this.camera.top + height - HEIGHT) this.camera.top = item.y - height / 2;
    this.look();
  }

  highlight() {
    const chosen = this.selected == null ? null : this.drawn[this.itemOf[this.selected]];
    for (const each of this.drawn) each.setAttribute("aria-selected", each === chosen);
    this.canvas.setAttribute("aria-activedescendant", chosen?.id ?? "");
  }

  extent() {
    return [this.canvas.clientWidth / this.camera.scale, this.canvas.clientHeight / this.camera.scale];
  }

  // The camera stays where it is from one graph to the next, unless it would then see nothing.
  look() {
    if (!this.items?.length || !this.canvas.clientWidth) return;
    const start = this.items[0].x;
    this.camera ??= { x: start, top: -8, scale: 1 };
    const [width, height] = this.extent();
    const inSight = ({ x, y }) => Math.abs(x - this.camera.x) < width / 2 && Math.abs(y - this.camera.top - height / 2) < height / 2;
    if (this.framed !== this.items && !this.camera.moved) this.camera.x = this.size.width <= width ? this.size.width / 2 : start;
    if (this.framed !== this.items && !this.items.some(inSight)) Object.assign(this.camera, { x: start, top: -8 });
    this.framed = this.items;
    this.scene.setAttribute("transform", `scale(${this.camera.scale}) translate(${width / 2 - this.camera.x},${-this.camera.top})`);
  }

  pan(x, y) {
    if (!this.camera) return;
    Object.assign(this.camera, { x: this.camera.x + x / this.camera.scale, top: this.camera.top + y / this.camera.scale, moved: true });
    this.look();
  }

  zoom(factor) {
    if (!this.camera) return;
    const middle = this.camera.top + this.extent()[1] / 2;
    this.camera.scale = Math.min(Math.max(this.camera.scale * factor, 0.02), 3);
    this.camera.top = middle - this.extent()[1] / 2;
    this.look();
  }

  fit() {
    if (!this.camera) return;
    const scale = Math.min(this.canvas.clientWidth / (this.size.width + 16), this.canvas.clientHeight / (this.size.height + 16), 1);
    this.camera = { x: this.size.width / 2, top: -8, scale };
    this.look();
  }

  listen() {
    const on = (type, handle) => this.canvas.addEventListener(type, handle, { passive: false });
    on("pointerdown", () => (this.dragged = false));
    on("pointermove", (event) => {
      if (event.buttons !== 1 || (!this.dragged && Math.hypot(event.movementX, event.movementY) < 2)) return;
      this.dragged = true;
      this.canvas.setPointerCapture(event.pointerId);
      this.pan(-event.movementX, -event.movementY);
    });
    // The wheel scrolls the notebook until the graph has been clicked.
    on("wheel", (event) => {
      if (event.ctrlKey) this.zoom(Math.exp(-event.deltaY / 300));
      else if (document.activeElement === this.canvas) this.pan(event.deltaX, event.deltaY);
      else return;
      event.preventDefault();
    });
    on("keydown", (event) => {
      if (!this.items?.length) return;
      const at = this.selected == null ? -1 : this.itemOf[this.selected];
      const go = (to) => this.select(this.items[Math.min(Math.max(to, 0), this.items.length - 1)].start, false);
      const action = {
        ArrowDown: () => go(at + 1),
        ArrowUp: () => go(at - 1),
        PageDown: () => go(at + 10),
        PageUp: () => go(at - 10),
        Home: () => go(0),
        End: () => go(Infinity),
        ArrowLeft: () => this.pan(-80, 0),
        ArrowRight: () => this.pan(80, 0),
        Enter: () => at >= 0 && this.activate(this.items[at]),
        "+": () => this.zoom(1.25),
        "-": () => this.zoom(0.8),
      }[event.key];
      if (!action) return;
      action();
      event.preventDefault();
      event.stopPropagation();
    });
  }
}
