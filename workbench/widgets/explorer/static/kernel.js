// The tab for kernels: where the time goes, and one kernel from its Program down to its assembly.

const SLOWEST = 8;

// Listings, in which each line knows the one that it comes from in the listing before.
class Levels {
  constructor(levels) {
    this.levels = levels.map((level) => ({ ...level }));
    this.levels.forEach((level, depth) => {
      const costs = level.title === "Loops" ? this.costs(depth) : null;
      const narrower = (text) => (costs ? text.replace(/^( +)\1/, "$1") : text); // loops nest deeply
      level.rows = level.lines.map(([text], at) =>
        html("div", { role: "option", "data-cost": costs && (costs[at] || ""), onclick: () => this.choose(depth, at) }, narrower(text)));
      const onkeydown = (event) => {
        const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
        if (!by) return;
        const from = this.chosen?.depth === depth ? this.chosen.at : level.rows.findIndex((row) => row.ariaSelected === "true") - by;
        this.choose(depth, Math.min(Math.max(from + by, 0), level.rows.length - 1), true);
        event.preventDefault();
      };
      const more = level.count > level.lines.length && html("div", {}, `… and ${counted(level.count - level.lines.length, "more line")}`);
      level.list = html("div", { class: "wb-code", role: "listbox", tabindex: 0, "aria-label": level.title, onkeydown }, html("div", {}, level.rows, more));
    });
    const notes = { Program: "Click a line for what it becomes", Loops: "with each line's instructions" };
    this.element = html("div", { class: "wb-levels" }, this.levels.filter(({ lines }) => lines.length).map(({ title, list }) =>
      html("section", { class: `wb-pane wb-${title.toLowerCase()}` }, html("header", {}, html("b", {}, title), html("span", { class: "wb-faint" }, levels.length > 2 && notes[title])), list)));
    // It opens at the heart of the kernel, as soon as it has a size to scroll in.
    const opening = new ResizeObserver(() => this.element.clientHeight && (opening.disconnect(), this.openAtTheHeart()));
    opening.observe(this.element);
  }

  costs(depth) {
    const counts = Array(this.levels[depth].lines.length).fill(0);
    for (const [, from] of this.levels[depth + 1].lines) if (from != null) counts[from]++;
    return counts;
  }

  // A line that opens a block stands for all of it.
  block(depth, at) {
    const { lines } = this.levels[depth];
    const indent = (line) => lines[line][0].search(/\S/);
    let stop = at + 1;
    while (depth === 1 && stop < lines.length && indent(stop) > indent(at)) stop++;
    return Array.from({ length: stop - at }, (_, each) => at + each);
  }

  // Of the loops with no other inside, that is the one with the most instructions. Those that add to a sum count most.
  openAtTheHeart() {
    if (this.levels.length < 3) return;
    const [{ lines }, costs] = [this.levels[1], this.costs(1)];
    const isLoop = (at) => /^\s*(for|while) /.test(lines[at][0]);
    const inner = [...lines.keys()].filter(isLoop).map((at) => this.block(1, at)).filter((block) => !block.slice(1).some(isLoop));
    const weight = (block) => sum(block.map((at) => costs[at] * (lines[at][0].includes("+=") ? 10 : 1)));
    if (inner.length) this.choose(1, inner.reduce((best, each) => (weight(each) > weight(best) ? each : best))[0], true);
  }

  choose(depth, at, reveal = false) {
    this.chosen = { depth, at };
    const lit = this.levels.map(() => new Set());
    lit[depth] = new Set(this.block(depth, at));
    for (let up = depth; up > 0; up--) for (const line of lit[up]) lit[up - 1].add(this.levels[up].lines[line]?.[1]);
    for (let down = depth + 1; down < lit.length; down++)
      this.levels[down].lines.forEach(([, from], line) => from != null && lit[down - 1].has(from) && lit[down].add(line));
    this.levels.forEach(({ rows, list }, level) => {
      rows.forEach((row, line) => row.setAttribute("aria-selected", lit[level].has(line)));
      const first = level === depth ? rows[at] : rows[densest(lit[level], rows.length)];
      if (!first || (level === depth && !reveal)) return;
      if (first.offsetTop < list.scrollTop || first.offsetTop > list.scrollTop + list.clientHeight - 48) list.scrollTop = first.offsetTop - 32;
    });
  }
}

// Where a screenful has the most of these lines: the compiler moves a few far from the others.
function densest(lines, count, screenful = 16) {
  const within = (start) => sum(Array.from({ length: screenful }, (_, at) => +lines.has(start + at)));
  return [...lines].filter((line) => line != null && line < count).sort((a, b) => within(b) - within(a) || a - b)[0];
}

class KernelPanel {
  constructor({ onkernel, onnode, onschedule }) {
    Object.assign(this, { onkernel, onnode, onschedule });
    [this.timeline, this.heading, this.facts, this.menus, this.stops, this.code] = ["timeline", "about", "cards", "row", "stops", "listings"].map((name) => html("div", { class: `wb-${name}` }));
    this.body = html("div", {}, this.menus, this.stops, this.code);
    this.element = html("div", {}, this.timeline, this.heading, this.facts, this.body);
  }

  // `profile` is absent unless it belongs to what the controls say. `kernel` is null if none was asked for.
  showTimes(profile, kernel, pending) {
    const kernels = profile?.kernels ?? [];
    const absent = pending && !profile?.failure ? "Timing the kernels…" : "The kernels have not been timed.";
    const segment = (each) => html("span", {
      style: `flex-grow: ${1e3 * each.share_of_time}`, class: each.name === kernel?.name && "wb-chosen",
      title: `${each.name}: ${inMs(each.median_ms)}`, onclick: () => this.onkernel(each),
    });
    const total = sum(kernels.map((each) => each.median_ms));
    const caption = kernels.length
      ? `${counted(kernels.length, "kernel")} in running order, as wide as their times: ${inMs(total)} in all${profile.unscheduled_ms ? `, and ${inMs(profile.unscheduled_ms)} without your schedules` : ""}`
      : absent;
    refill(this.timeline, html("div", { class: kernels.length > 150 && "wb-dense" }, kernels.map(segment)), html("p", { class: "wb-faint" }, caption));
    this.facts.className = kernel === null ? "" : "wb-cards";
    if (kernel === null) return refill(this.facts, kernels.length > 0 && this.slowest(kernels));
    // The process that measures may have made another kernel: it lacks those that a user has defined.
    const timed = kernel?.name && kernels.find((each) => each.name === kernel.name && inWords(each.schedule ?? {}) === inWords(kernel.schedule));
    refill(this.facts, (kernel === undefined || kernel.name != null) && this.cards(timed, profile?.peaks, pending || (profile && !kernel) ? "…" : "–"));
  }

  cards(timed, peaks, absent) {
    if (!timed) return ["Kernel time", "Arithmetic", "Memory traffic"].map((title) => card(title, absent, []));
    const { median_ms: ms, unscheduled_ms: usual, gflops, share_of_peak: share, gb_per_s: rate, in_integers: integers } = timed;
    const ratio = usual && `${rounded(Math.max(ms / usual, usual / ms))}× ${ms > usual ? "slower" : "faster"} than the ${inMs(usual)} without your schedules`;
    const peak = peaks[integers ? "peak_integer_gops" : "peak_gflops"];
    const unit = integers ? "GOP/s" : "GFLOP/s";
    return [
      card("Kernel time", inMs(ms), [`${inPercent(timed.share_of_time, timed.share_of_time < 0.001 ? 2 : 1)} of the run`, ratio]),
      share ? card("Arithmetic", `${inPercent(share, 0)} of the peak`, [meter(share), `${rounded(gflops)} of ${rounded(peak)} ${unit}`, timed.schedule?.band > 0 && "with the rows that bands compute twice"])
        : card("Arithmetic", gflops ? `${rounded(gflops)} ${unit}` : "–", [!gflops && "no products to count"]),
      card("Memory traffic", maybe(rate, (each) => `${rounded(each)} GB/s`), [
        peaks.near_gb_per_s && `the peak is ${rounded(peaks.near_gb_per_s)} from the L2 cache, and ${rounded(peaks.far_gb_per_s)} from beyond it`,
      ]),
    ];
  }

  slowest(kernels) {
    const chosen = [...kernels].sort((a, b) => b.median_ms - a.median_ms).slice(0, SLOWEST);
    const line = (each) => html("tr", {},
      html("td", {}, button(each.name, () => this.onkernel(each), { class: "wb-link" })), html("td", {}, each.kernel),
      [inMs(each.median_ms), inPercent(each.share_of_time)].map((text) => html("td", { class: "wb-short" }, text)),
      html("td", { class: "wb-short" }, maybe(each.share_of_peak, (share) => inPercent(share, 0)), each.share_of_peak && meter(each.share_of_peak)));
    const head = ["The slowest kernels", "Kind", "Time", "Of the run", "Of the peak"].map((title) => html("th", { scope: "col" }, title));
    return html("table", { class: "wb-slowest" }, html("thead", {}, html("tr", {}, head)), html("tbody", {}, chosen.map(line)));
  }

  showCode(kernel) {
    const focused = this.menus.contains(document.activeElement) && document.activeElement.ariaLabel;
    if (!kernel?.name) {
      refill(this.heading, html("p", {}, kernel?.text ?? "Choose a node or a kernel, for its Program, its loops and its assembly."));
      return [this.menus, this.stops, this.code].forEach((part) => refill(part));
    }
    // Exporters name nodes like paths, and a kernel's mostly share a folder.
    const folder = kernel.name.slice(0, kernel.name.lastIndexOf("/") + 1);
    const short = (name) => (name.startsWith(folder) && name.slice(folder.length)) || name;
    const link = (name) => button(short(name), () => this.onnode(name), { class: "wb-link", title: name });
    refill(this.heading, html("p", {}, html("b", {}, kernel.name), ` is the kernel '${kernel.kind}'`,
      kernel.nodes.length > 0 && [", for ", kernel.nodes.map((name, at) => [at > 0 && ", ", link(name)])], "."));
    const menus = kernel.menus.map(({ label, options }) => {
      const own = menuField(label, options.map(({ text }, at) => [text, at]), (at) => at >= 0 && this.onschedule(options[at].kernel, options[at].fields));
      const at = options.findIndex(({ chosen }) => chosen);
      own.show(at >= 0 ? at : label === "Tile" ? kernel.schedule.tile.join(" × ") : "other");
      return own.element;
    });
    const offered = (label) => kernel.menus.some((each) => each.label === label);
    const fixed = { ...kernel.schedule, band: null, ...(offered("Kernel") && { kernel: null, layout: null }), ...(offered("Tile") && { tile: null }) };
    refill(this.menus, html("b", {}, "Schedule"), inWords(fixed) && html("span", {}, inWords(fixed)), menus);
    if (focused) this.menus.querySelector(`[aria-label="${focused}"]`)?.focus();
    refill(this.stops, kernel.stops.map(({ side, neighbour, node, why }) =>
      why === "is an output" ? html("p", {}, `It ends here, since ${node} is an output.`)
        : html("p", {}, "Not fused with ", link(neighbour), ` ${side} it, since ${node === neighbour ? "that" : short(node)} ${why.replace(/^joins the group (.*) instead$/, "can be in only one kernel, and is in $1")}.`)));
    refill(this.code, new Levels(kernel.levels).element);
  }
}
