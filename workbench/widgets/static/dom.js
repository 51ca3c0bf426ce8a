// Names from a model are untrusted. They reach the page only as text nodes and attribute values, through these.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function button(text, onclick, attributes = {}) {
  return html("button", { type: "button", onclick, ...attributes }, text);
}

// Short cells do not break over lines, and the prose and the long names beside them do.
function tableOf({ title, header, rows, folded }) {
  const cell = (text) => html("td", { class: text.length <= 18 && "wb-short" }, text);
  const head = html("tr", {}, header.map((text) => html("th", { scope: "col" }, text)));
  const table = html("table", {}, html("thead", {}, head), html("tbody", {}, rows.map((row) => html("tr", {}, row.map(cell)))));
  return html("details", { open: !folded }, html("summary", {}, title), rows.length > 0 && table);
}

// Gives an element other children. As with `html`, lists are flattened and what is absent is left out.
function refill(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

function shortened(text, most) {
  return text.length <= most ? text : `…${text.slice(1 - most)}`;
}
