// Where a graph's boxes and edges go. dagre decides that, but for the nodes that only feed a constant to another:
// among the rest they would bend the data's path at every layer, so they sit as chips on top of their reader.

const WIDTH = 176;
const HEIGHT = 34;
const CHIP = { width: 83, height: 16, gap: 6, most: 6 };

// Gives each of the `items` its place and its size. An item is a box, or a fold of several.
function layOut(boxes, items) {
  const itemOf = new Int32Array(boxes.length);
  items.forEach((item, at) => itemOf.fill(at, item.start, item.stop));
  const links = boxes.flatMap(([, , , sources], box) => sources.map((source) => ({ from: itemOf[source[0]], to: itemOf[box], value: source.join(" ") }))).filter(({ from, to }) => from !== to);
  const chips = chipsOf(boxes, items, links);
  const strip = (at) => Math.ceil(chips[at].length / 2) * (CHIP.height + CHIP.gap);

  const layout = new dagre.graphlib.Graph().setGraph({ nodesep: 12, ranksep: 22, edgesep: 12, ranker: "tight-tree" });
  items.forEach((item, at) => item.isChip || layout.setNode(`${at}`, { width: item.fold ? WIDTH + 28 : WIDTH, height: HEIGHT + strip(at) }));
  for (const { from, to, value } of links.filter(({ from }) => !items[from].isChip)) {
    if (!layout.hasEdge(`${from}`, `${to}`)) layout.setEdge(`${from}`, `${to}`, { from: items[from], to: items[to], values: new Set() });
    layout.edge(`${from}`, `${to}`).values.add(value);
  }
  dagre.layout(layout);

  const stubs = [];
  for (const at of layout.nodes()) {
    const { x, y, width, height } = layout.node(at);
    const item = Object.assign(items[at], { x, y: y + (height - HEIGHT) / 2, width, height: HEIGHT, top: y - height / 2 });
    chips[at].forEach((chip, index) => {
      const place = { x: x + (index % 2 ? 1 : -1) * (width - CHIP.width) / 2, y: item.top + CHIP.height / 2 + Math.floor(index / 2) * (CHIP.height + CHIP.gap) };
      Object.assign(chip, place, { width: CHIP.width, height: CHIP.height });
      stubs.push({ points: [place, { x: place.x, y: item.y }] });
    });
  }
  // Edges leave from a box's foot, and come in between its chips.
  const edges = layout.edges().map((edge) => layout.edge(edge));
  for (const { from, to, points } of edges) {
    if (from.top < from.y - HEIGHT) points[0] = { x: from.x, y: from.y + HEIGHT / 2 };
    if (to.top < to.y - HEIGHT) points.splice(-1, 1, { x: to.x, y: to.top - 2 }, { x: to.x, y: to.y });
  }
  return { itemOf, edges: [...edges, ...stubs], size: layout.graph() };
}

// For each item, those that sit on it.
function chipsOf(boxes, items, links) {
  const readers = items.map(() => new Set());
  for (const { from, to } of links) readers[from].add(to);
  const chips = items.map(() => []);
  items.forEach((item, at) => {
    const [[role, , , sources], [reader]] = [boxes[item.start], readers[at]];
    item.isChip = !item.fold && role === "node" && !sources.length && readers[at].size === 1 && chips[reader].length < CHIP.most && boxes[items[reader].start][0] === "node" && !items[reader].fold;
    if (item.isChip) chips[reader].push(item);
  });
  return chips;
}
