// The tabs under the graphs.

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
    for (const tab of this.tabs) {
      const chosen = tab.textContent === title;
      fill(tab, { "aria-selected": `${chosen}`, tabindex: chosen ? 0 : -1 }, []);
      this.panels[tab.textContent].hidden = !chosen;
    }
    return this.tabs.find((tab) => tab.textContent === title);
  }

  set(title, ...children) {
    this.panels[title].replaceChildren();
    fill(this.panels[title], {}, children);
  }
}

function nodePanel([, name, operator], [change, , how], details) {
  const picture = ({ source, caption }) =>
    html("figure", {}, source && html("img", { src: source, alt: caption }), html("figcaption", {}, caption));
  const code = details?.code;
  return [
    html("p", {}, html("b", {}, `${operator} ${name}`), change && ` is ${change}${how ? `: ${how}` : ""}.`),
    html("div", { class: "wb-columns" },
      html("div", {}, (details?.tables ?? []).map((table) => tableOf(table))),
      html("div", {}, (details?.pictures ?? []).map(picture))),
    code?.text ? html("details", { open: true }, html("summary", {}, code.title), html("pre", { tabindex: 0 }, code.text)) : html("p", {}, code ? code.title : "…"),
  ];
}

function pinsPanel(pinned, restore, unpin) {
  if (!pinned.table) return html("p", {}, "Pin a configuration to compare it with others.");
  const actions = (at) => {
    const label = pinned.table.rows[at][0];
    return html("td", {},
      button("Show", () => restore(pinned.configurations[at]), { "aria-label": `Show ${label}` }),
      button("Unpin", () => unpin(at), { "aria-label": `Unpin ${label}` }));
  };
  return [tableOf(pinned.table, actions), html("img", { src: pinned.picture, alt: pinned.alt, class: "wb-figure" })];
}

function scriptsPanel({ python, shell }) {
  const script = (title, text) => [html("p", {}, html("b", {}, title)), html("pre", { tabindex: 0 }, text ?? "")];
  return [...script("In Python", python), ...script("On the command line", shell)];
}
