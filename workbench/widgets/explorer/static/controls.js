// The controls. They hold no state but the order of the passes: `change` gets the settings that one has altered.

const PATTERNS = ["unstructured", "2x1", "4x1", "2:4"];

class Controls {
  constructor(change) {
    this.change = change;
    this.rows = new Map();
    this.setters = [];
    this.list = html("ol", { class: "wb-passes" });
    const readout = html("output");
    const percent = (share) => (readout.textContent = `${Math.round(100 * share)}%`);
    const slider = html("input", {
      type: "range", min: 0, max: 0.95, step: 0.05, "aria-label": "Zeros",
      oninput: () => percent(slider.value),
      onchange: () => change({ sparsity: slider.valueAsNumber }),
    });
    this.setters.push(({ sparsity }) => percent((slider.value = sparsity)));
    this.reconstruct = html("input", { type: "checkbox", onchange: () => change({ reconstruct: this.reconstruct.checked }) });
    this.layout = this.menu("Layout", null, { "as it is": false, "channels last": true }, (on) => {
      const others = this.now.passes.filter((name) => !this.offer.channelsLast.includes(name));
      this.setPasses([...others, ...(on ? this.offer.channelsLast : [])]);
    });
    const same = (values) => Object.fromEntries(values.map((value) => [value, value]));
    const group = (legend, ...children) => html("fieldset", {}, html("legend", {}, legend), children);
    this.element = html(
      "aside", { "aria-label": "Controls" },
      group("Pruning", html("div", { class: "wb-field" }, html("span", {}, "Zeros"), slider, readout),
        this.menu("Pattern", "pattern", same(PATTERNS)),
        this.menu("Scope", "scope", { default: null, ...same(["layer", "size", "global", "speed"]) }),
        html("label", { title: "Needs calibration=, and takes minutes" }, this.reconstruct, " Refit on the samples")),
      group("Quantisation",
        this.menu("Weights", "weights", { float: null, ...same(["int8", "int4"]) }),
        this.menu("Activations", "activations", { default: null, ...same(["int8", "int4", "float"]) })),
      group("Compiling", this.layout,
        this.menu("Pipeline", "constants", same(["lazy", "deferred", "eager"])),
        this.menu("Backend", "backend", same(["cpu", "interpreter", "cuda"])),
        this.menu("Threads", "threads", same([1, 2, 4, 8, 16]))),
    );
    this.element.prepend(group("Passes", this.list));
  }

  menu(label, setting, choices, onchange = (value) => this.change({ [setting]: value })) {
    const option = (text, value) => html("option", { value: JSON.stringify(value) }, text);
    const select = html("select", { "aria-label": label, onchange: () => onchange(JSON.parse(select.value)) },
      Object.entries(choices).map(([text, value]) => option(text, value)));
    this.setters.push((now) => {
      const value = setting ? now[setting] : this.offer.channelsLast.every((name) => now.passes.includes(name));
      if (![...select.options].some((each) => each.value === JSON.stringify(value))) select.append(option(`${value}`, value));
      select.value = JSON.stringify(value);
    });
    return html("div", { class: "wb-field" }, html("span", {}, label), select);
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

  row({ name, summary, options, own, required }) {
    const toggle = () => this.setPasses(box.checked ? [...this.now.passes, name] : this.now.passes.filter((each) => each !== name));
    const box = html("input", { type: "checkbox", "aria-label": name, onchange: toggle });
    const counts = html("span", { class: "wb-counts" });
    const inputs = Object.entries(options).map(([key, usual]) => {
      const type = { boolean: "checkbox", number: "number", string: "text" }[typeof usual];
      const property = { checkbox: "checked", number: "valueAsNumber", text: "value" }[type];
      const onchange = () => {
        const { [key]: _, ...given } = this.now.options[name] ?? {};
        if (input[property] !== usual && !Number.isNaN(input[property])) given[key] = input[property];
        this.change({ options: { ...this.now.options, [name]: given } });
      };
      const input = html("input", { type, step: "any", "aria-label": `${key} of ${name}`, onchange });
      const show = () => (input[property] = this.now.options[name]?.[key] ?? usual);
      return { element: html("div", { class: "wb-field" }, html("span", {}, key), input), show };
    });
    const element = html(
      "li", { "data-name": name, class: own && "wb-own" },
      html("div", { class: "wb-field" }, html("label", {}, box, ` ${name}`), counts,
        button("↑", () => this.move(element, true), { "aria-label": `Move ${name} up` }),
        button("↓", () => this.move(element, false), { "aria-label": `Move ${name} down` })),
      html("p", { title: summary }, summary),
      required && html("p", { class: "wb-required", title: required }, "Compiling requires it, ticked or not."),
      inputs.length > 0 && html("details", { open: own }, html("summary", {}, "Options"), inputs.map((each) => each.element)),
    );
    return { element, box, counts, inputs, signature: JSON.stringify([summary, options]) };
  }

  show(offer, now, results) {
    Object.assign(this, { offer, now });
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
    for (const [name, row] of this.rows) {
      const [rewrites, declined, seconds] = results?.[name] ?? [];
      row.box.checked = now.passes.includes(name);
      row.counts.textContent = rewrites == null ? "" : `${rewrites} · ${(1e3 * seconds).toFixed(0)} ms`;
      row.counts.title = rewrites == null ? "" : `${rewrites} rewrites, ${declined} declined`;
      if (now !== this.shown) row.inputs.forEach((input) => input.show());
    }
    if (now !== this.shown) this.setters.forEach((set) => set(now));
    Object.assign(this.reconstruct, { checked: now.reconstruct, disabled: !offer.calibrated });
    this.shown = now;
  }
}
