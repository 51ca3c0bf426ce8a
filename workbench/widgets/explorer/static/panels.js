// The tabs under the graphs, but for the kernel's.

class Tabs {
  constructor(titles) {
    this.panels = Object.fromEntries(titles.map((title) => [title, html("div", { role: "tabpanel", "aria-label": title, tabindex: 0 })]));
    const onkeydown = (event) => {
      const by = { ArrowRight: 1, ArrowLeft: titles.length - 1 }[event.key];
      if (by) this.open(titles[(titles.indexOf(event.target.textContent) + by) % titles.length]).focus();
    };
    this.tabs = titles.map((title) => button(title, () => this.open(title), { role: "tab", onkeydown }));
    this.element = html("div", { class: "wb-tabs" }, html("div", { role: "tablist" }, this.tabs), Object.values(this.panels));
    this.open(titles[0]);
  }

  open(title) {
    this.title = title;
    for (const tab of this.tabs) {
      const chosen = tab.textContent === title;
      fill(tab, { "aria-selected": `${chosen}`, tabindex: chosen ? 0 : -1 }, []);
      this.panels[tab.textContent].hidden = !chosen;
    }
    return this.tabs.find((tab) => tab.textContent === title);
  }
}

function meter(share) {
  return html("span", { class: "wb-meter", style: `--share: ${Math.min(share, 1)}` });
}

function nodePanel([role, name, operator], [change, , how], details) {
  const picture = ({ source, caption }) => html("figure", {}, source && html("img", { src: source, alt: caption }), html("figcaption", {}, caption));
  const history = details?.history;
  return [
    html("p", {}, html("b", {}, name === operator ? name : `${operator} ${name}`), change && ` is ${change}${how ? `: ${how}` : ""}.`),
    details ? details.text && html("p", {}, details.text) : html("p", {}, "…"),
    history && (history.rows.length ? tableOf(history) : html("p", { class: "wb-faint" }, "No pass declined it.")),
    html("div", { class: "wb-columns" },
      html("div", {}, (details?.tables ?? []).map(tableOf)),
      html("div", { class: "wb-pictures" }, (details?.pictures ?? []).map(picture))),
  ];
}

// Each has its heading, its field, and that in words.
const PINNED = [
  ["Latency", "median_ms", inMs],
  ["Speed-up", "speedup", (ratio) => `${ratio.toFixed(2)}×`],
  ["Accuracy", "accuracy", inPercent],
  ["Error", "error", inPowers],
  ["Weights", "bytes", inBytes],
  ["Peak memory", "peak_bytes", inBytes],
];

function pinsPanel(pins, restore, unpin) {
  if (!pins.length) return html("p", {}, "Pin a configuration to compare it with others.");
  const columns = PINNED.filter(([, field]) => pins.some(({ row }) => row[field] != null));
  const most = (field) => largest(pins.map(({ row }) => row[field] ?? 0)) || 1;
  const line = ({ row, settings }) => html("tr", {},
    html("th", { scope: "row" }, row.label, html("div", { class: "wb-faint" }, settings ? null : "Its pass has been edited since"), html("div", { class: "wb-faint" }, row.reason ?? row.mismatch ?? row.not_run ?? (row.status !== "done" && row.status))),
    columns.map(([, field, write]) => html("td", { class: "wb-short" }, maybe(row[field], write), row[field] != null && meter(row[field] / most(field)))),
    html("td", { class: "wb-actions" },
      button("Show", () => restore(settings), { "aria-label": `Show ${row.label}`, disabled: !settings }),
      button("Unpin", () => unpin(row.label), { "aria-label": `Unpin ${row.label}` })));
  const head = ["Configuration", ...columns.map(([title]) => title), ""].map((title) => html("th", { scope: "col" }, title));
  return html("table", { class: "wb-pins" }, html("thead", {}, html("tr", {}, head)), html("tbody", {}, pins.map(line)));
}

function scriptsPanel({ python, shell }) {
  const script = (title, text) => [html("p", {}, html("b", {}, title)), html("pre", { tabindex: 0 }, text ?? "")];
  return [...script("In Python", python), ...script("On the command line", shell)];
}
