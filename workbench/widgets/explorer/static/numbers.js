// The cards of numbers. A card shows a number only if it belongs to what the controls say now.

function inBytes(count) {
  const [unit, size] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, size]) => count >= size) ?? ["B", 1];
  return `${(count / size).toFixed(size > 1 ? 1 : 0)} ${unit}`;
}

const inMs = (ms) => `${ms >= 1000 ? ms.toFixed(0) : ms.toPrecision(3)} ms`;
const inPercent = (share) => `${(100 * share).toFixed(1)}%`;
const inFull = (count) => count.toLocaleString("en");
const maybe = (value, format) => (value == null ? "–" : format(value));

// Each has its title, the step that measures it, the field that it waits for, and its lines. The first line is large.
const CARDS = [
  ["Nodes", null, "nodes", (r, o) => [`${o.nodes} → ${r.nodes}`, `passes took ${inMs(1e3 * r.passes_s)}`]],
  ["Weights", null, "bytes", (r, o) => [inBytes(r.bytes), `from ${inBytes(o.bytes)}`]],
  ["Transposed", null, "transposed_bytes", (r, o) => [maybe(r.transposed_bytes, inBytes), `from ${maybe(o.transposed_bytes, inBytes)} a run`]],
  ["Error", "error", "agrees", (r) => [
    r.error == null ? "not finite" : r.error && r.error.toExponential(1),
    r.agrees === false ? "differs from the original" : r.not_run ? "but only a part was run" : "agrees with the original",
    r.differs_with && `with ${r.differs_with}`,
    r.backend_agrees === false && "and our backend differs from ONNX Runtime",
  ]],
  ["Accuracy", "accuracy", "accuracy", (r) => [
    inPercent(r.accuracy),
    `from ${inPercent(r.original_accuracy)}`,
    `on ${inFull(r.pictures)}${r.pictures < r.pictures_offered ? ` of ${inFull(r.pictures_offered)}` : ""} pictures`,
  ]],
  ["Latency", "latency", "median_ms", (r) => [
    inMs(r.median_ms),
    `ONNX Runtime ${maybe(r.peer_ms, inMs)}`,
    `${r.speedup.toFixed(2)}x it on the original`,
  ]],
  ["Compile time", "latency", "compile_s", (r) => [
    `${r.compile_s.toFixed(2)} s`,
    `ONNX Runtime ${maybe(r.peer_setup_s, (s) => `${s.toFixed(2)} s`)}`,
    `${r.steps} steps a run, ${r.fallback_nodes} fallbacks`,
  ]],
  ["Peak memory", "memory", "peak_bytes", (r) => [
    inBytes(r.peak_bytes),
    `ONNX Runtime ${maybe(r.peer_peak_bytes, inBytes)}`,
    `the passes ${maybe(r.passes_peak_bytes, inBytes)}`,
  ]],
];

function cardsOf(offer, row, pending) {
  return CARDS.filter(([title]) => title !== "Accuracy" || offer.labelled).map(([title, step, field, lines]) => {
    const failure = step && (row[`${step}_failure`] ?? row.reason);
    const [first, ...others] = field in row ? lines(row, offer.original) : failure ? ["failed", failure] : [pending ? "…" : "–"];
    const warns = failure || (title === "Error" && (row.agrees === false || row.not_run || row.backend_agrees === false));
    return html(
      "div", { class: `wb-card${warns ? " wb-warns" : ""}`, role: "group", "aria-label": title },
      html("span", {}, title), html("b", {}, `${first}`),
      others.filter(Boolean).map((line) => html("span", { title: line }, line)),
    );
  });
}
