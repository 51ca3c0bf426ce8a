// One graph, with pan, zoom and folds. Only the boxes that are not folded away are ever laid out.

const LEAST_SCALE = 0.8; // that is still easy to read
const SIGNS = { added: "+", removed: "−", changed: "~" };

class Pane {
  constructor(title, onselect) {
    Object.assign(this, { title, onselect, looks: { byChanges: true }, outlined: [] });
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

  show(graph, marks) {
    const isNew = graph.key !== this.graph.key;
    Object.assign(this, { graph, marks, isDrawn: false }); // until it is painted
    refill(this.heading, html("b", {}, this.title), `: ${counted(graph.boxes.filter(([role]) => role === "node").length, "node")}`);
    if (!isNew) return;
    this.nodes = new Map(graph.boxes.flatMap(([role, name], box) => (role === "node" ? [[name, box]] : [])));
    Object.assign(this, { selected: null, outlined: [], looks: { byChanges: this.looks.byChanges } });
    this.opened.clear();
    this.layOut();
  }

  // `types` has those of each box's results. Boxes are coloured `byChanges`, or by `heat`, or not at all.
  paint(looks) {
    const isNew = !this.isDrawn || Object.entries(looks).some(([name, value]) => value !== this.looks[name]);
    this.looks = looks;
    if (this.items && isNew) this.draw();
  }

  boxesOf(names) {
    return names.map((name) => this.nodes?.get(name)).filter((box) => box != null);
  }

  // The nodes of one kernel.
  outline(names) {
    this.outlined = this.boxesOf(names);
    this.highlight();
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
    Object.assign(this, layOut(this.graph.boxes, this.items));
  }

  draw() {
    const paths = this.edges.map(({ points }) => `M${points.map(({ x, y }) => `${x},${y}`).join("L")}`);
    this.isDrawn = true;
    this.drawn = this.items.map((item) => this.drawItem(item));
    refill(this.scene, svg("path", { class: "wb-edges", d: paths.join("") }), this.drawShapes(this.edges), this.drawn);
    this.highlight();
    this.look();
  }

  // A value's shape stands once, at the rightmost of its edges, where it crosses none of the others.
  drawShapes(edges) {
    const rightmost = new Map();
    for (const edge of this.looks.types ? edges : []) {
      const [value, ...others] = edge.values ?? [];
      if (value && !others.length && !(rightmost.get(value)?.x > edge.points[1].x)) rightmost.set(value, { ...edge.points[1], from: edge.from });
    }
    const taken = [];
    return [...rightmost].map(([value, { x, y, from }]) => {
      const [source, result] = value.split(" ");
      const [, type, sizes] = /^(\w+)\[(.*)\]$/.exec(this.looks.types[source][0][result]) ?? [];
      if (sizes == null || sizes === "...") return null;
      const text = `${sizes.replaceAll(", ", "×") || "scalar"}${type === "float32" ? "" : ` ${type}`}`;
      const left = Math.min(x, from.x + from.width / 2) + 6;
      const place = { y, left, right: left + 6 * text.length };
      if (taken.some((other) => other.y === y && other.left < place.right && left < other.right)) return null;
      taken.push(place);
      return svg("text", { x: left, y: y + 3.5, class: "wb-shape" }, text);
    });
  }

  drawItem(item) {
    let [role, name, title] = this.graph.boxes[item.start];
    let change = this.marks[item.start][0];
    const { byChanges, heat } = this.looks;
    let { text: value, strength } = heat ? heat.of(item) : { text: "" };
    if (item.fold) {
      const inside = this.marks.slice(item.start, item.stop).map(([each]) => each);
      const counts = Object.entries(SIGNS).map(([kind, sign]) => [sign, inside.filter((each) => each === kind).length]);
      const nodes = this.graph.boxes.slice(item.start, item.stop).filter(([each]) => each === "node").length;
      if (byChanges) value = counts.filter(([, count]) => count).map((pair) => pair.join("")).join(" ");
      [role, title, name, change] = ["fold", `▸ ${item.label}`, counted(nodes, "node"), ""];
    }
    const label = [title, name, change, value].filter(Boolean).join(", ");
    const room = (letter, beside = "") => Math.floor((item.width - 16 - (beside && 7 * beside.length + 4)) / letter);
    const heading = `${SIGNS[change] && byChanges ? `${SIGNS[change]} ` : ""}${title}`;
    const most = item.isChip ? Math.floor((item.width - 8) / 5.6) : room(7.2, item.fold ? "" : value);
    const clipped = heading.length > most ? `${heading.slice(0, most - 1)}…` : heading;
    const texts = item.isChip ? svg("text", { x: 5, y: 11.5, class: "wb-name" }, clipped) : [
      svg("text", { x: 9, y: 15, class: "wb-operator" }, clipped),
      svg("text", { x: 9, y: 28, class: "wb-name" }, shortened(name, room(5.6))),
      value && svg("text", { x: item.width - 8, y: item.fold ? 28 : 15, class: "wb-value" }, value),
    ];
    return svg(
      "g",
      {
        id: `wb-${freshToken()}`, class: `wb-box wb-${role} wb-${(byChanges && change) || "same"}`, style: strength > 0 && `--heat: ${strength}`,
        transform: `translate(${item.x - item.width / 2},${item.y - item.height / 2})`,
        role: "option", "aria-label": label, onclick: () => this.dragged || this.activate(item),
      },
      svg("title", {}, label),
      svg("rect", { width: item.width, height: item.height, rx: role === "input" || role === "output" ? 12 : 4 }),
      texts,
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
    this.unseen = box != null;
    this.look();
  }

  highlight() {
    if (!this.isDrawn) return;
    const chosen = this.selected == null ? null : this.drawn[this.itemOf[this.selected]];
    const fused = new Set(this.outlined.map((box) => this.drawn[this.itemOf[box]]));
    for (const each of this.drawn) {
      each.setAttribute("aria-selected", each === chosen);
      each.classList.toggle("wb-fused", fused.has(each));
    }
    this.canvas.setAttribute("aria-activedescendant", chosen?.id ?? "");
  }

  extent() {
    return [this.canvas.clientWidth / this.camera.scale, this.canvas.clientHeight / this.camera.scale];
  }

  // The camera stays where it is from one graph to the next, unless it would then see nothing, or not the selection.
  // A pane that is hidden has no size, so that waits until it shows.
  look() {
    if (!this.items?.length || !this.canvas.clientWidth) return;
    const camera = (this.camera ??= { x: this.items[0].x, top: -12, scale: 1 });
    const isNew = this.framed !== this.items || this.framedIn !== this.canvas.clientWidth;
    const chosen = this.unseen && this.selected != null && this.items[this.itemOf[this.selected]];
    const [width, height] = this.extent();
    const inSight = (item, margin = 0) => Math.abs(item.x - camera.x) < width / 2 - margin * item.width && Math.abs(item.y - camera.top - height / 2) < height / 2 - 2 * margin * HEIGHT;
    if (chosen && !inSight(chosen, 0.5)) this.frame(chosen, Math.max(chosen.y - height / 2, -12));
    else if (isNew && !camera.moved) this.frame(chosen || this.items.find((item) => item.y > camera.top) || this.items[0], camera.top);
    if (isNew && !this.items.some((item) => inSight(item))) this.frame(this.items[0], Math.max(this.items[0].y - height / 2, -12));
    Object.assign(this, { framed: this.items, framedIn: this.canvas.clientWidth, unseen: false });
    this.scene.setAttribute("transform", `scale(${camera.scale}) translate(${this.extent()[0] / 2 - camera.x},${-camera.top})`);
  }

  // As much as fits of the rows from `top` down, with `item` among it. It zooms out a little, unless the user has zoomed.
  frame(item, top) {
    const { camera, canvas } = this;
    const rows = [item, ...this.items.filter(({ y }) => y > top && y < top + canvas.clientHeight / LEAST_SCALE)];
    const [left, right] = [Math.min(...rows.map(({ x, width }) => x - width / 2)) - 12, Math.max(...rows.map(({ x, width }) => x + width / 2)) + 24];
    if (!camera.zoomed) camera.scale = Math.min(Math.max(canvas.clientWidth / (right - left), LEAST_SCALE), 1);
    const slack = Math.max((this.extent()[0] - item.width) / 2 - 16, 0);
    const fits = right - left <= 1.3 * this.extent()[0];
    Object.assign(camera, { top, x: fits ? Math.min(Math.max((left + right) / 2, item.x - slack), item.x + slack) : item.x });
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
    Object.assign(this.camera, { top: middle - this.extent()[1] / 2, zoomed: true, moved: true });
    this.look();
  }

  fit() {
    if (!this.camera) return;
    const scale = Math.min(this.canvas.clientWidth / (this.size.width + 16), this.canvas.clientHeight / (this.size.height + 16), 1);
    this.camera = { x: this.size.width / 2, top: -12, scale, zoomed: true, moved: true };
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
