// A small widget: the controls that Python lists, above the HTML that it makes for their values.

const FIELDS = {
  menu: ({ label, choices }, change) => menuField(label, choices, change),
  share: ({ label }, change) => shareField(label, change),
  count: ({ label, most }, change) => countField(label, most, change),
  switch: ({ label, note }, change) => {
    const own = switchField(label, change);
    return { ...own, element: html("div", { class: "wb-switch" }, own.element, html("span", {}, note)) };
  },
};

export default {
  render({ model, el }) {
    const link = new Link(model, ["choice", "view", "work"], () => update());
    const rows = link.get("controls").rows;
    const fields = rows.map((row) => FIELDS[row.kind](row, (value) => link.choose("choose", { values: { ...link.choice.values, [row.name]: value } })));
    const controls = html("div", { class: "wb-row" }, fields.map((each) => each.element));
    const status = html("p", { role: "status", class: "wb-status" });
    const alert = html("div", { role: "alert", class: "wb-alert" });
    const view = html("div", { class: "wb-view" });
    const element = frame("wb-panel", controls, status, alert, view);
    const shown = {};

    function update() {
      const [{ values }, current, gone] = [link.choice, link.current("view"), link.state === "gone"];
      if (values && shown.values !== values) rows.forEach(({ name }, at) => fields[at].show(values[name]));
      if (current && shown.view !== current) view.innerHTML = current.html ?? ""; // Python has escaped every name
      Object.assign(shown, { values, view: current });
      element.dataset.state = gone ? "gone" : current ? "done" : link.state === "waiting" ? "blocked" : "working";
      status.textContent = { blocked: WAITING, working: `${link.get("work").doing ?? "Working"}…` }[element.dataset.state] ?? "";
      alert.textContent = gone ? GONE : (current?.failure ?? "");
      view.classList.toggle("wb-stale", gone || !current);
      controls.classList.toggle("wb-stale", (controls.inert = gone));
    }

    el.append(element);
    update();
    return link.close;
  },
};
