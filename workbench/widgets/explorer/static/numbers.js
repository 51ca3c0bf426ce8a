// Numbers in words, and the cards. A card shows a number only if it belongs to what the controls say now.

function inBytes(count) {
  const [unit, size] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, size]) => count >= size) ?? ["B", 1];
  return `${(count / size).toFixed(size > 1 ? 1 : 0)} ${unit}`;
}

const rounded = (number) => (number >= 99.95 ? number.toFixed(0) : number.toPrecision(3));
const inMs = (ms) => (ms < 0.09995 ? `${rounded(1e3 * ms)} µs` : `${rounded(ms)} ms`);
const inSeconds = (seconds) => `${seconds.toFixed(2)} s`;
const inPercent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;
const inFull = (count) => count.toLocaleString("en");
const inPowers = (error) => (error ? error.toExponential(1) : "0");
const counted = (count, noun, ending = "s") => `${inFull(count)} ${noun}${count === 1 ? "" : ending}`;
const maybe = (value, format) => (value == null ? "–" : format(value));
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

function inWords({ kernel, layout, tile, band, ...others }) {
  const bands = band != null && (band ? `bands of ${counted(band, "row")}` : "no bands");
  return [kernel, layout?.replace("_", " "), tile && `tile ${tile.join(" × ")}`, bands, ...Object.entries(others).map((pair) => pair.join(" "))].filter(Boolean).join(", ");
}

// Each has its title, the step that measures it, the field that it waits for, and its lines. The first line is large.
const CARDS = [
  ["Latency", "latency", "median_ms", (r) => [inMs(r.median_ms), `peer: ${maybe(r.peer_ms, inMs)}`, r.fallback_nodes > 0 && `${counted(r.fallback_nodes, "node")} left to it`]],
  ["Speed-up", "latency", "speedup", (r) => [`${r.speedup.toFixed(2)}×`, `over the peer's ${inMs(r.original_ms).replace(" ", "\u00a0")} on the original`]],
  ["Accuracy", "accuracy", "accuracy", (r) => [
    inPercent(r.accuracy),
    `from ${inPercent(r.original_accuracy)}, on ${inFull(r.pictures)}${r.pictures < r.pictures_offered ? ` of ${inFull(r.pictures_offered)}` : ""} pictures`,
  ]],
  ["Error", "error", "agrees", (r) => [
    r.error == null ? "mismatch" : inPowers(r.error),
    r.mismatch ?? (r.agrees === false ? "differs from the original" : r.not_run ? "but only a part was run" : "agrees with the original"),
    r.differs_with && `with ${r.differs_with}`,
    r.backend_agrees === false && "and our backend differs from ONNX Runtime",
  ]],
  ["Weights", null, "bytes", (r, o) => [inBytes(r.bytes), `from ${inBytes(o.bytes)}`]],
  ["Transposed", null, "transposed_bytes", (r, o) => [inBytes(r.transposed_bytes), `a run, from ${maybe(o.transposed_bytes, inBytes)}`]],
  ["Compile time", "latency", "compile_s", (r) => [inSeconds(r.compile_s), `peer: ${maybe(r.peer_setup_s, inSeconds)}`, `passes: ${inSeconds(r.passes_s)}`]],
  ["Peak memory", "memory", "peak_bytes", (r) => [inBytes(r.peak_bytes), `peer: ${maybe(r.peer_peak_bytes, inBytes)}`, `passes: ${maybe(r.passes_peak_bytes, inBytes)}`]],
];

function card(title, first, others, warns) {
  return html("div", { class: `wb-card${warns ? " wb-warns" : ""}`, role: "group", "aria-label": title },
    html("span", {}, title), html("b", {}, first), others.filter(Boolean).map((line) => html("span", {}, line)));
}

function cardsOf(labelled, original, row, pending) {
  return CARDS.filter(([title]) => title !== "Accuracy" || labelled).map(([title, step, field, lines]) => {
    const failed = step && !(field in row) && (row[`${step}_failure`] ?? row.reason);
    const [first, ...others] = field in row ? lines(row, original) : [failed ? "failed" : pending ? "…" : "–"];
    return card(title, first, others, failed || (title === "Error" && (row.agrees === false || row.not_run || row.backend_agrees === false)));
  });
}

// Why measurements failed, each reason once.
function failuresOf(row) {
  const texts = Object.entries(row).filter(([key]) => key === "reason" || key.endsWith("_failure")).map(([, text]) => text);
  return texts.filter((text, at) => !texts.slice(0, at).some((earlier) => text.includes(earlier))).join(" ");
}
