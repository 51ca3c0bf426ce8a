// The controls. They hold no state but the passes' order, and which are on show: `change` gets the altered settings.

const same = (...values) => values.map((value) => [value, value]);
const prunes = (now) => now.sparsity > 0 || now.pattern !== "unstructured";

// A pattern such as 2:4 fixes the share of zeros.
function zerosOf(pattern) {
  const [kept, among] = pattern.split(":");
  return among && 1 - kept / among;
}

// Each has its label, its setting, its choices, and when it matters. Otherwise it shows only among all the settings.
const MENUS = [
  ["Pattern", "pattern", same("unstructured", "2x1", "4x1", "2:4"), prunes],
  ["Scope", "scope", [["default", null], ...same("layer", "size", "global", "speed")], prunes],
  ["Weights", "weights", [["float", null], ...same("int8", "int4")], () => true],
  ["Activations", "activations", [["default", null], ...same("int8", "int4", "float")], (now) => now.weights],
  ["Layers", "layers", [["default", null], ...same("all")], (now) => prunes(now) || now.weights],
  ["Threads", "threads", same(1, 2, 4, 8, 16), () => true],
  ["Pipeline", "constants", same("lazy", "deferred", "eager"), (now) => now.constants !== "lazy"],
  ["Backend", "backend", same("cpu", "interpreter", "cuda"), (now) => now.backend !== "cpu"],
];

class Controls {
  constructor(change) {
    this.change = change;
    this.rows = new Map();
    this.list = html("ol", { class: "wb-passes", "aria-label": "Passes" });
    this.idle = html("span", { class: "wb-faint" });
    this.more = button("", () => this.expand(!this.element.classList.contains("wb-all")), { class: "wb-link" });
    this.schedules = html("div", { class: "wb-row wb-schedules" });

    const layout = menuField("Layout", [["as it is", false], ["channels last", true]], (on) => {
      const others = this.now.passes.filter((name) => !this.offer.channelsLast.includes(name));
      this.setPasses([...others, ...(on ? this.offer.channelsLast : [])]);
    });
    const menus = MENUS.map(([label, setting, choices, matters]) => [menuField(label, choices, (value) => change({ [setting]: value })), (now) => now[setting], matters]);
    this.refit = switchField("Refit on the samples", (reconstruct) => change({ reconstruct }));
    this.refit.element.title = "It needs calibration=, and takes minutes";
    this.zeros = shareField("Zeros", (sparsity) => change({ sparsity }));
    this.fields = [
      [this.zeros, (now) => zerosOf(now.pattern) ?? now.sparsity, () => true],
      ...menus.slice(0, 2),
      [this.refit, (now) => now.reconstruct, (now) => prunes(now) && (this.offer.calibrated || now.reconstruct)],
      ...menus.slice(2, 5),
      [layout, (now) => this.offer.channelsLast.every((name) => now.passes.includes(name)), () => true],
      ...menus.slice(5),
    ];
    this.element = html("section", { class: "wb-controls", "aria-label": "Controls" },
      html("div", { class: "wb-row" }, this.fields.map(([each]) => each.element)), this.schedules,
      this.list, html("p", {}, this.idle, this.more));
    this.expand(false);
  }

  expand(all) {
    this.element.classList.toggle("wb-all", all);
    fill(refill(this.more, all ? "Show fewer" : "Show all passes and settings"), { "aria-expanded": `${all}` }, []);
  }

  order() {
    return [...this.list.children].map((row) => row.dataset.name);
  }

  setPasses(on) {
    this.change({ passes: this.order().filter((name) => on.includes(name)) });
  }

  // It is the neighbour that moves, so that the button keeps the keyboard's focus.
  move(row, up) {
    if (up) row.previousSibling && row.after(row.previousSibling);
    else row.nextSibling && row.before(row.nextSibling);
    if (this.now.passes.includes(row.dataset.name)) this.setPasses(this.now.passes);
  }

  row({ name, summary, options, own, usual, required }) {
    const toggle = switchField(name, (on) => this.setPasses(on ? [...this.now.passes, name] : this.now.passes.filter((each) => each !== name)));
    const counts = html("span", { class: "wb-counts" });
    const inputs = Object.entries(options).map(([key, preset]) => {
      const type = { boolean: "checkbox", number: "number", string: "text" }[typeof preset];
      const property = { checkbox: "checked", number: "valueAsNumber", text: "value" }[type];
      const onchange = () => {
        const { [key]: _, ...given } = this.now.options[name] ?? {};
        if (input[property] !== preset && !Number.isNaN(input[property])) given[key] = input[property];
        this.change({ options: { ...this.now.options, [name]: given } });
      };
      const input = html("input", { type, step: "any", "aria-label": `${key} of ${name}`, ...onEntry(onchange) });
      return { element: field(key, input), show: () => (input[property] = this.now.options[name]?.[key] ?? preset) };
    });
    const mover = (text, way) => button(text, () => this.move(element, way === "up"), { "aria-label": `Move ${name} ${way}` });
    const more = html("div", { class: "wb-row wb-more" }, inputs.map((each) => each.element),
      required && html("span", { class: "wb-faint wb-extra", title: required }, "Compiling runs it even if it is not ticked."));
    const element = html("li", { "data-name": name, class: own && "wb-own" },
      toggle.element, counts, html("span", { class: "wb-summary" }, summary),
      html("span", { class: "wb-extra" }, mover("↑", "up"), mover("↓", "down")), more.children.length > 0 && more);
    return { element, toggle, counts, inputs, more, own, usual, signature: JSON.stringify([summary, options]) };
  }

  show(offer, now, results) {
    Object.assign(this, { offer, now });
    this.showPasses(results);
    if (now === this.shown) return;
    for (const [each, valueOf, matters] of this.fields) {
      each.show(valueOf(now));
      each.element.classList.toggle("wb-extra", !matters(now));
    }
    for (const input of this.zeros.element.querySelectorAll("input")) input.disabled = zerosOf(now.pattern) != null;
    this.refit.box.disabled = !offer.calibrated && !now.reconstruct;
    refill(this.schedules, Object.entries(now.schedules).map(([name, fields]) => {
      const { [name]: _, ...schedules } = now.schedules;
      return field("Your schedule", `${name}: ${inWords(fields)}`, button("Reset", () => this.change({ schedules }), { "aria-label": `Reset the schedule of ${name}` }));
    }));
    this.shown = now;
  }

  showPasses(results) {
    const { offer, now } = this;
    for (const pass of offer.passes) {
      const old = this.rows.get(pass.name);
      if (old?.signature === JSON.stringify([pass.summary, pass.options])) continue;
      const row = this.row(pass);
      this.rows.set(pass.name, row);
      if (old) old.element.replaceWith(row.element);
      else if (pass.own) this.list.prepend(row.element);
      else this.list.append(row.element);
    }
    // The passes that are on take the places of those that are on, in their own order.
    const order = this.order();
    const queue = now.passes.filter((name) => this.rows.has(name));
    const wanted = order.map((name) => (now.passes.includes(name) ? queue.shift() : name));
    if (`${wanted}` !== `${order}`) this.list.append(...wanted.map((name) => this.rows.get(name).element));

    const fewAreOff = offer.passes.filter(({ name, usual }) => usual && !now.passes.includes(name)).length <= 3;
    const hidden = { true: 0, false: 0 };
    for (const [name, row] of this.rows) {
      const [rewrites, declined, seconds] = results?.[name] ?? [];
      const [on, given] = [now.passes.includes(name), Object.keys(now.options[name] ?? {}).length > 0];
      row.toggle.show(on);
      row.counts.textContent = rewrites == null ? "" : `${inFull(rewrites)}×`;
      row.counts.title = rewrites == null ? "" : `${counted(rewrites, "rewrite")} in ${inMs(1e3 * seconds)}, and ${declined} declined`;
      // Once on show a pass stays, so that nothing moves from under the pointer.
      row.matters ||= row.own || given || rewrites > 0 || (!on && row.usual && fewAreOff);
      row.element.classList.toggle("wb-extra", !row.matters);
      row.more.classList.toggle("wb-extra", !row.own && !given);
      hidden[on] += !row.matters;
      if (now !== row.shown) row.inputs.forEach((input) => input.show());
      row.shown = now;
    }
    const others = this.list.querySelector("li:not(.wb-extra)") ? "other " : "";
    const idle = hidden.true > 0 ? `${counted(hidden.true, `${others}pass`, "es")} changed nothing, and ${hidden.false} are off. ` : `${hidden.false} ${others}passes are off. `;
    this.idle.textContent = results ? idle : "";
  }
}
