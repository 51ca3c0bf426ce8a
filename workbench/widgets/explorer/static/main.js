// The explorer's end of the conversation with Python. `_widget.py` has the other.

class Page {
  constructor(model) {
    this.model = model;
    this.pending = null; // a choice that Python has not yet echoed
    this.selection = null;
    this.drawn = {};
    this.controls = new Controls((settings) => this.choose(settings));
    this.panes = ["Before", "After"].map((title) => new Pane(title, (pane, box) => this.select(pane, box)));
    this.tabs = new Tabs(["Node", "Declined", "Pinned", "Take away"]);

    this.status = html("span", { role: "status", class: "wb-status" });
    this.bar = html("progress", { "aria-label": "Progress" });
    this.cancel = button("Cancel", () => this.send("cancel"));
    this.again = button("Measure", () => this.send("measure"));
    this.fault = button("Find the fault", () => this.send("fault"));
    this.pin = button("Pin", () => (this.send("pin"), this.tabs.open("Pinned")));
    this.alert = html("div", { role: "alert", class: "wb-alert" });
    this.note = html("div", { role: "status", class: "wb-note" });
    this.cards = html("div", { class: "wb-cards" });

    this.query = html("input", { type: "search", placeholder: "Find a node", "aria-label": "Find a node", onkeydown: (event) => event.key === "Enter" && this.search() });
    this.found = html("span", { role: "status" });
    this.step = html("input", { type: "range", min: 0, value: 0, "aria-label": "Step", onchange: () => this.goTo(this.step.valueAsNumber) });
    this.event = html("div", { class: "wb-event", role: "status" });
    const stepper = (text, label, by) => button(text, () => this.goTo(this.step.valueAsNumber + by), { "aria-label": label });
    const legend = Object.entries(SIGNS).map(([change, sign]) => html("span", { class: `wb-key wb-${change}` }, `${sign} ${change}`));

    const folder = html("input", { type: "text", value: "exported", "aria-label": "Folder" });
    this.export = button("Export", () => this.send("export", { folder: folder.value }));
    this.scripts = html("div");
    this.tabs.set("Take away", html("div", { class: "wb-row" }, "The model, figures, tables and this code, to the folder", folder, this.export), this.scripts);

    this.results = html("div", {},
      html("div", { class: "wb-row" }, this.query, this.found, stepper("◀", "Previous step", -1), this.step, stepper("▶", "Next step", 1), legend),
      this.event,
      html("div", { class: "wb-panes" }, this.panes.map((pane) => pane.element)));
    this.element = html(
      // The classes keep MathJax away from names, and the attribute keeps JupyterLab's shortcuts away from our keys.
      "div", { class: "wb-explorer tex2jax_ignore mathjax_ignore", "data-lm-suppress-shortcuts": "true" },
      this.controls.element,
      html("div", { class: "wb-main" },
        html("div", { class: "wb-row" }, html("b", {}, this.get("offer").label), this.status, this.bar, this.cancel, this.again, this.fault, this.pin),
        this.cards, this.alert, this.note, this.results, this.tabs.element),
    );
  }

  get(name) {
    return this.model.get(`_${name}`);
  }

  get choice() {
    return this.pending ?? this.get("choice");
  }

  send(kind, more = {}) {
    this.model.send({ kind, ...more });
  }

  choose(settings) {
    this.pending = { configuration: { ...this.choice.configuration, ...settings }, token: `${Math.random()}` };
    this.send("choose", this.pending);
    this.update();
  }

  goTo(step) {
    this.step.value = step;
    this.send("step", { step: this.step.valueAsNumber });
  }

  select(pane, box) {
    const twin = pane.marks[box][1];
    for (const each of this.panes) each.select(each === pane ? box : twin);
    this.selection = { pane, box, key: pane.graph.key };
    this.send("inspect", { key: pane.graph.key, index: box });
    this.tabs.open("Node");
    this.update();
  }

  // Each Enter goes on to the next match: first those after the passes, and then those that were removed.
  search() {
    const text = this.query.value.trim().toLowerCase();
    const matches = (pane) => pane.graph.boxes.flatMap(([, name, operator], box) => (`${operator} ${name}`.toLowerCase().includes(text) ? [[pane, box]] : []));
    const [before, after] = this.panes;
    const hits = text ? [...matches(after), ...matches(before).filter(([, box]) => before.marks[box][1] == null)] : [];
    const next = (hits.findIndex(([pane, box]) => pane === this.selection?.pane && box === this.selection.box) + 1) % hits.length;
    this.found.textContent = hits.length ? `${next + 1} of ${hits.length}` : text && "none";
    if (hits.length) this.select(...hits[next]);
  }

  // Draws a part again only if what it shows is new.
  once(part, sources, draw) {
    if (this.drawn[part]?.every((source, at) => source === sources[at])) return;
    this.drawn[part] = sources;
    draw(...sources);
  }

  update() {
    if (this.pending?.token === this.get("choice").token) this.pending = null;
    const { token, configuration } = this.choice;
    const current = (name) => (this.get(name).token === token ? this.get(name) : undefined);
    const [outcome, failure, numbers, note] = ["outcome", "failure", "numbers", "note"].map(current);
    this.controls.show(this.get("offer"), configuration, outcome?.passes);
    this.element.dataset.state = failure ? "failed" : !outcome ? "working" : (numbers?.status ?? "working");
    for (const part of [this.results, this.scripts, this.tabs.panels.Declined, this.tabs.panels.Node]) part.classList.toggle("wb-stale", !outcome);
    this.showStatus(outcome, failure, numbers, note);
    this.once("note", [note, numbers?.row.not_run], (_, untried) => {
      const jump = note?.step && button("Show that step", () => this.goTo(note.step));
      this.note.replaceChildren(...[note?.text ?? untried, jump].filter(Boolean));
    });
    this.once("graphs", ["before", "after", "view"].map((name) => this.get(name)), (...traits) => this.showGraphs(...traits));
    this.once("outcome", [this.get("outcome")], (shown) => {
      this.tabs.set("Declined", (shown.tables ?? []).map((table) => tableOf(table)));
      this.scripts.replaceChildren(...scriptsPanel(shown));
    });
    this.once("pins", [this.get("pinned")], (pinned) =>
      this.tabs.set("Pinned", pinsPanel(pinned, (settings) => this.choose(settings), (index) => this.send("unpin", { index }))));
    this.once("node", [this.selection, this.get("details"), this.get("view")], (selection, details) => {
      if (!selection || selection.key !== selection.pane.graph.key) return this.tabs.set("Node", html("p", {}, "Click a node for its shapes, attributes, weights and code."));
      const own = details.key === selection.key && details.index === selection.box;
      this.tabs.set("Node", nodePanel(selection.pane.graph.boxes[selection.box], selection.pane.marks[selection.box], own ? details : null));
    });
  }

  showStatus(outcome, failure, numbers, note) {
    const busy = !failure && (!outcome || numbers?.status === "running");
    const { doing, share } = outcome ? (numbers ?? {}) : this.get("work");
    const idle = { waiting: "Too large to measure unasked", cancelled: "Cancelled" }[numbers?.status] ?? "";
    this.status.textContent = busy ? `${doing ?? (outcome ? "Measuring" : "Working")}…` : idle;
    this.bar.value = share ?? 0; // without a value it would be animated, and take a core from the timing
    this.bar.hidden = this.cancel.hidden = !busy && !note?.busy;
    this.again.hidden = busy;
    this.fault.hidden = numbers?.row.agrees !== false;
    this.export.disabled = !outcome;
    this.pin.disabled = !outcome || busy; // the next choice would cut its measurements short
    const kept = this.get("outcome").token ? " Below is the last good state." : "";
    this.once("alert", [failure], () => (this.alert.textContent = failure ? failure.text + kept : ""));
    this.once("cards", [numbers, busy], () => this.cards.replaceChildren(...cardsOf(this.get("offer"), numbers?.row ?? {}, busy)));
  }

  showGraphs(before, after, view) {
    const heading = (side, { boxes }) => `${side}: ${boxes.filter(([role]) => role === "node").length} nodes`;
    if (!view.keys) return this.panes[0].show(before, before.boxes.map(() => ["", null, ""]), heading("Before", before));
    if (view.keys[0] !== before.key || view.keys[1] !== after.key) return;
    const steps = this.get("outcome").steps;
    Object.assign(this.step, { max: steps, value: view.step });
    this.event.textContent = view.step ? `Step ${view.step} of ${steps}: ${view.text}` : `All ${steps} steps together. The slider goes through them one by one.`;
    this.panes[0].show(before, view.marks[0], heading("Before", before));
    this.panes[1].show(after, view.marks[1], heading("After", after));
    if (!view.step) return;
    const firsts = view.marks.map((marks) => marks.findIndex(([change]) => change));
    this.panes.forEach((pane, side) => pane.select(firsts[side] >= 0 ? firsts[side] : Math.min(Math.max(firsts[1 - side] - 1, 0), pane.marks.length - 1)));
  }
}

export default {
  render({ model, el }) {
    const page = new Page(model);
    const traits = "offer choice outcome failure work before after view numbers pinned details note".split(" ");
    const update = () => page.update();
    for (const name of traits) model.on(`change:_${name}`, update);
    el.append(page.element);
    update();
    return () => traits.forEach((name) => model.off(`change:_${name}`, update));
  },
};
