// The two graphs, with the search, the colours and the steps above them.

class Graphs {
  constructor(link, onselect) {
    Object.assign(this, { link, onselect, by: "changes" });
    this.panes = ["Before", "After"].map((title) => new Pane(title, (pane, box) => onselect(pane, box)));
    [this.before, this.after] = this.panes;

    this.query = html("input", {
      type: "search", placeholder: "Find a node or a value", "aria-label": "Find a node or a value",
      onkeydown: (event) => event.key === "Enter" && this.search(),
    });
    this.found = html("span", { role: "status", class: "wb-faint" });
    this.colour = menuField("Colour by", same("changes", ...Object.keys(COLOURS)), (by) => {
      this.colourBy(by);
      this.open(this.after);
      link.send("colour", { by });
      link.onchange();
    });
    this.legend = html("span", { class: "wb-legend" });
    this.step = html("input", { type: "range", min: 0, value: 0, "aria-label": "Step", onchange: () => this.goTo(this.step.valueAsNumber) });
    this.event = html("span", { class: "wb-event", role: "status" });
    const stepper = (text, label, by) => button(text, () => this.goTo(this.step.valueAsNumber + by), { "aria-label": label });
    this.steps = html("div", { class: "wb-row wb-steps" }, field("Rewrites", stepper("‹", "Previous step", -1), this.step, stepper("›", "Next step", 1)), this.event);
    // Where two would be too narrow, there is one at a time.
    this.sides = this.panes.map((pane) => button(pane.title, () => this.open(pane)));
    this.element = html("div", { class: "wb-results" },
      html("div", { class: "wb-row wb-tools" }, html("span", { class: "wb-sides" }, this.sides), html("div", { class: "wb-field" }, this.query, this.found), this.colour.element, this.legend),
      html("div", { class: "wb-panes" }, this.panes.map((pane) => pane.element)), this.steps);
    this.open(this.before);
  }

  colourBy(by) {
    this.colour.show((this.by = by));
  }

  open(chosen) {
    this.panes.forEach((pane, at) => {
      pane.element.classList.toggle("wb-behind", pane !== chosen);
      this.sides[at].setAttribute("aria-pressed", pane === chosen);
    });
  }

  goTo(step) {
    this.step.value = step;
    this.link.send("step", { step: this.step.valueAsNumber });
    this.link.onchange();
  }

  // Whether the slider has been moved, and the graphs have not yet followed.
  get lags() {
    return this.step.valueAsNumber !== (this.link.get("view").step ?? 0);
  }

  // Each Enter goes on to the next match: first those after the passes, and then those that only the original has.
  search() {
    const text = this.query.value.trim().toLowerCase();
    const has = (words) => words.toLowerCase().includes(text);
    const fits = (pane, box) => {
      const [, name, operator, , values] = pane.graph.boxes[box];
      return has(`${operator} ${name}`) || values.some(has);
    };
    const hitsIn = (pane) => pane.graph.boxes.flatMap((_, box) => (text && fits(pane, box) ? [[pane, box]] : []));
    const lost = hitsIn(this.before).filter(([{ marks }, box]) => marks[box][1] == null || !fits(this.after, marks[box][1]));
    const exact = ([pane, box]) => [pane.graph.boxes[box][1], ...pane.graph.boxes[box][4]].some((name) => name.toLowerCase() === text);
    const hits = [...hitsIn(this.after), ...lost].sort((a, b) => exact(b) - exact(a));
    this.hit = { text, at: this.hit?.text === text ? (this.hit.at + 1) % hits.length || 0 : 0 };
    this.found.textContent = hits.length ? `${this.hit.at + 1} of ${hits.length}` : text && "none";
    if (!hits.length) return;
    this.open(hits[this.hit.at][0]);
    this.onselect(...hits[this.hit.at]);
  }

  // Marks a box, and its twin on the other side.
  select(pane, box) {
    for (const each of this.panes) each.select(each === pane || box == null ? box : pane.marks[box][1]);
  }

  show(before, after, view, steps) {
    if (!view.keys) return this.before.show(before, before.boxes.map(() => ["", null, ""]));
    if (!this.after.graph.key) this.open(this.after);
    Object.assign(this.step, { max: steps, value: view.step });
    this.steps.hidden = steps === 0;
    this.event.textContent = view.step ? `${view.step} of ${steps}: ${view.text}` : `${inFull(steps)} in all. The slider shows one at a time.`;
    this.before.show(before, view.marks[0]);
    this.after.show(after, view.marks[1]);
    if (!view.step) return;
    const firsts = view.marks.map((marks) => marks.findIndex(([change]) => change));
    this.panes.forEach((pane, side) => pane.select(firsts[side] >= 0 ? firsts[side] : Math.min(Math.max(firsts[1 - side] - 1, 0), pane.marks.length - 1)));
  }

  // `profile` is absent unless it belongs to what the controls say.
  paint(view, sizes, colours, profile, pending) {
    const sizesOf = (pane) => sizes.boxes?.[pane.graph.key];
    const byChanges = this.by === "changes" || view.step > 0;
    const given = colours.key === this.after.graph.key && colours.by === this.by ? colours : {};
    const heat = byChanges ? null
      : this.by === "time" ? profile?.kernels.length > 0 && timeHeat(this.after.graph.boxes.length, profile.kernels, (names) => this.after.boxesOf(names))
      : this.by === "memory" ? sizesOf(this.after) && heatOf("memory", sizesOf(this.after).map(([, bytes]) => bytes))
      : given.values && heatOf(this.by, given.values.map((value) => (value === "NaN" ? Infinity : value)));
    const keys = Object.entries(SIGNS).map(([change, sign]) => html("span", { class: `wb-key wb-${change}` }, `${sign} ${change}`));
    const absent = this.by === "time" && !pending ? "Not measured" : (given.failure ?? "Working…");
    refill(this.legend, byChanges ? keys : heat ? heat.legend : absent);
    for (const pane of this.panes) pane.paint({ types: sizesOf(pane), byChanges, heat: pane === this.after && heat });
  }
}
