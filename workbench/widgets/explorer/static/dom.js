// Names from a model are untrusted. They reach the page only as text nodes and attribute values, through these.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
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

function tableOf({ title, header, rows, folded }, extra = () => null) {
  const head = html("tr", {}, header.map((cell) => html("th", { scope: "col" }, cell)));
  const body = rows.map((row, at) => html("tr", {}, row.map((cell) => html("td", {}, cell)), extra(at)));
  const table = html("table", {}, html("thead", {}, head), html("tbody", {}, body));
  return html("details", { open: !folded }, html("summary", {}, title), rows.length > 0 && table);
}

function shortened(text, most) {
  return text.length <= most ? text : `…${text.slice(1 - most)}`;
}
