// The explorer's page. `_widget.py` tells it what to show.

const TRAITS = "offer choice outcome failure work numbers profile pinned note before after view sizes selection colour colours details kernel".split(" ");

class Page {
  constructor(model) {
    const link = (this.link = new Link(model, TRAITS, () => this.update()));
    this.selection = null; // by name, so that it outlasts a change of the graph
    this.drawn = {};
    this.controls = new Controls((settings) => this.choose(settings));
    this.graphs = new Graphs(link, (pane, box) => this.select(pane, box));
    this.tabs = new Tabs(["Kernel", "Node", "Declined", "Pinned", "Take away"]);
    this.kernel = new KernelPanel({
      onkernel: ({ name, nodes }) => this.selectNode([name, ...nodes], name),
      onnode: (name) => this.selectNode([name]),
      onschedule: (kernel, fields) => {
        // A tile belongs to its kind of kernel.
        const { schedules } = link.choice.configuration;
        const { tile: _, ...others } = schedules[kernel] ?? {};
        this.choose({ schedules: { ...schedules, [kernel]: { ...(fields.kernel ? others : schedules[kernel]), ...fields } } });
      },
    });
    this.tabs.panels.Kernel.append(this.kernel.element);

    this.status = html("span", { role: "status", class: "wb-status" });
    this.bar = html("progress", { "aria-label": "Progress" });
    this.cancel = button("Cancel", () => link.send("cancel"));
    this.again = button("Measure", () => link.choose("measure", { configuration: link.choice.configuration }));
    this.fault = button("Find the fault", () => link.send("fault"));
    this.pin = button("Pin", () => (link.send("pin"), this.tabs.open("Pinned")), { class: "wb-primary" });
    this.alert = html("div", { role: "alert", class: "wb-alert" });
    this.note = html("div", { role: "status", class: "wb-note" });
    this.cards = html("div", { class: "wb-cards wb-summary-cards" });

    const folder = html("input", { type: "text", value: "exported", "aria-label": "Folder" });
    this.export = button("Export", () => link.send("export", { folder: folder.value }), { class: "wb-primary" });
    this.scripts = html("div");
    refill(this.tabs.panels["Take away"], field("The model, figures, tables and this code, to the folder", folder, this.export), this.scripts);

    const { label, standIns } = link.get("offer");
    const sizes = standIns.length > 0 && `Symbolic sizes are taken as ${standIns.slice(0, 8).join(", ")}${standIns.length > 8 ? ", …" : ""}. `;
    this.actions = html("span", { class: "wb-actions" }, this.bar, this.cancel, this.again, this.fault, this.pin);
    this.element = frame("wb-explorer",
      html("header", {}, html("h3", {}, label), this.status, this.actions),
      this.controls.element, this.alert, this.cards,
      html("p", { class: "wb-faint wb-conditions" }, sizes, "The peer is ONNX Runtime."),
      this.note, this.graphs.element, this.tabs.element);
  }

  choose(settings) {
    this.link.choose("choose", { configuration: { ...this.link.choice.configuration, ...settings } });
  }

  select(pane, box, kernel = null) {
    if (this.tabs.title !== "Node") this.tabs.open("Kernel");
    const [role, name] = pane.graph.boxes[box] ?? [];
    this.selection = { id: freshToken(), after: pane === this.graphs.after, role, name, kernel, tab: this.tabs.title };
    this.link.send("inspect", { selection: this.selection });
    this.graphs.select(pane, box);
    this.update();
  }

  // The first of these that the graph has. A kernel that only copies has no node.
  selectNode(names, kernel) {
    this.graphs.open(this.graphs.after);
    this.select(this.graphs.after, this.graphs.after.boxesOf(names)[0], kernel);
  }

  // The pane and the box of the selection, on its own side if that still has it.
  located() {
    const { after, role, name } = this.selection ?? {};
    const panes = after ? [...this.graphs.panes].reverse() : this.graphs.panes;
    return panes.map((pane) => [pane, pane.graph.boxes.findIndex((box) => box[0] === role && box[1] === name)]).find(([, box]) => box >= 0);
  }

  // Draws a part again only if what it shows is new.
  once(part, sources, draw) {
    if (this.drawn[part]?.every((source, at) => source === sources[at])) return;
    this.drawn[part] = sources;
    draw(...sources);
  }

  update() {
    const { link } = this;
    const gone = link.state === "gone";
    const [outcome, failure, numbers, note, profile] = ["outcome", "failure", "numbers", "note", "profile"].map((name) => link.current(name));
    const busy = !gone && !failure && (!outcome || numbers?.status === "running");
    this.controls.show(link.get("offer"), link.choice.configuration, outcome?.passes);
    this.element.dataset.state = gone ? "gone" : link.state === "waiting" && !outcome ? "blocked" : failure ? "failed" : !outcome ? "working" : (numbers?.status ?? "working");
    this.showStatus(outcome, failure, numbers, note, busy);
    this.followOtherViews();
    this.showGraphs(profile, busy);
    this.showSelection(profile, busy);
    this.once("outcome", [link.get("outcome")], (shown) => {
      refill(this.tabs.panels.Declined, (shown.tables ?? []).map(tableOf));
      refill(this.scripts, scriptsPanel(shown));
    });
    this.once("pins", [link.get("pinned")], ({ pins = [] }) =>
      refill(this.tabs.panels.Pinned, pinsPanel(pins, (settings) => this.choose(settings), (label) => link.send("unpin", { label }))));

    for (const part of [this.scripts, this.tabs.panels.Declined, this.tabs.panels.Node]) part.classList.toggle("wb-stale", !outcome && !gone);
    this.graphs.element.classList.toggle("wb-stale", gone || (!outcome && "keys" in link.get("view")) || this.graphs.lags);
    for (const part of [this.controls.element, this.actions, this.cards, this.tabs.element]) part.classList.toggle("wb-stale", (part.inert = gone));
  }

  // Python answers one selection and one colouring, so all the views of an explorer share them.
  followOtherViews() {
    const { link, graphs } = this;
    this.once("colour", [link.get("colour")], ({ by }) => link.isHeard && by && graphs.colourBy(by));
    this.once("selection", [link.get("selection")], (theirs) => {
      if (!link.isHeard || theirs.id === this.selection?.id) return;
      this.selection = theirs;
      if (this.located()) graphs.select(...this.located());
    });
  }

  showStatus(outcome, failure, numbers, note, busy) {
    const { link } = this;
    const { doing, share } = outcome ? (numbers ?? {}) : link.get("work");
    const idle = { waiting: "Too large to measure unasked", cancelled: "Cancelled" }[numbers?.status] ?? "";
    this.status.textContent = link.state === "waiting" ? WAITING : busy ? `${doing ?? (outcome ? "Measuring" : "Working")}…` : idle;
    this.bar.value = share ?? 0; // without a value it would be animated, and take a core from the timing
    this.bar.hidden = this.cancel.hidden = !busy && !note?.busy;
    this.again.hidden = busy;
    this.fault.hidden = numbers?.row.agrees !== false;
    this.export.disabled = !outcome;
    this.pin.disabled = !outcome || busy; // the next choice would cut its measurements short
    const kept = link.get("outcome").token ? " Below is the last good state." : "";
    const alert = link.state === "gone" ? GONE : failure ? failure.text + kept : failuresOf(numbers?.row ?? {}).replace(/cannot have the schedule.*/, "$& Reset it above.");
    this.once("alert", [alert], () => (this.alert.textContent = alert));
    this.once("note", [note, numbers?.row.not_run], (_, untried) =>
      refill(this.note, note?.text ?? untried, note?.step > 0 && button("Show that step", () => this.graphs.goTo(note.step))));
    this.once("cards", [numbers, busy, link.get("sizes")], (_, __, { transposed }) => {
      const { labelled, original } = link.get("offer");
      refill(this.cards, cardsOf(labelled, { ...original, transposed_bytes: transposed }, numbers?.row ?? {}, busy));
    });
  }

  showGraphs(profile, busy) {
    const [before, after, view, sizes, colours] = ["before", "after", "view", "sizes", "colours"].map((name) => this.link.get(name));
    if (view.keys && (view.keys[0] !== before.key || view.keys[1] !== after.key)) return; // the rest is on its way
    this.once("graphs", [before, after, view], () => {
      this.graphs.show(before, after, view, this.link.get("outcome").steps);
      if (!view.step && this.located()) this.graphs.select(...this.located());
    });
    const timed = this.graphs.by === "time" && [profile, busy];
    this.once("paint", [view, sizes, colours, this.graphs.by, timed[0], timed[1]], () => this.graphs.paint(view, sizes, colours, profile, busy));
  }

  showSelection(profile, busy) {
    const { link, selection } = this;
    const answer = (name) => (link.get(name).selection === selection.id && link.get(name).view === link.get("view").id ? link.get(name) : undefined);
    const [details, kernel] = selection ? [answer("details"), link.current("view") && answer("kernel")] : [null, null];
    this.once("node", [selection, details, link.get("view")], () => {
      const [pane, box] = this.located() ?? [];
      refill(this.tabs.panels.Node, pane ? nodePanel(pane.graph.boxes[box], pane.marks[box], details) : html("p", {}, "Choose a node for its values, its weights, and what the passes made of it."));
    });
    // Until the answer comes the last one stays, dimmed and without its times, so that the page does not jump.
    if (kernel !== undefined) this.once("code", [kernel], () => this.kernel.showCode(kernel));
    for (const part of [this.kernel.heading, this.kernel.body]) part.classList.toggle("wb-stale", kernel === undefined);
    this.once("times", [profile, kernel, busy], () => this.kernel.showTimes(profile, kernel, busy));
    this.once("group", [kernel, link.get("view")], () => this.graphs.after.outline(link.get("view").step ? [] : (kernel?.nodes ?? [])));
  }
}

export default {
  render({ model, el }) {
    const page = new Page(model);
    el.append(page.element);
    page.update();
    return page.link.close;
  },
};
