// Colouring the final graph by a number for each box.

const largest = (numbers) => numbers.reduce((most, each) => Math.max(most, each), 0);
const root = (value, most) => Math.sqrt(value / (most || 1));

// Each has what it shows, how a fold combines its boxes, a number in words, and how strongly that is coloured, up to 1.
const COLOURS = {
  time: { about: "Each kernel's time", combine: sum, write: inMs, strength: root },
  memory: { about: "Results and weights", combine: sum, write: inBytes, strength: root },
  zeros: { about: "Of each layer's weight", combine: largest, write: (share) => inPercent(share, 0), strength: (share) => share, most: 1 },
  error: {
    about: "From the original",
    combine: largest,
    write: (error) => (error === Infinity ? "NaN" : inPowers(error)),
    // Rounding stays pale, and so does what is a hundred times smaller than the worst.
    strength: (error, most) => Math.min(Math.max(1 + Math.log10(error / Math.max(most, 1e-4)) / 2, 0), 1),
  },
};

// `values` are what the boxes say. A box that is fused into another's kernel has only that kernel's `tint`.
function heatOf(by, values, tints = values) {
  const scale = COLOURS[by];
  const most = scale.most ?? largest(tints.filter(Number.isFinite));
  const of = ({ start, stop, fold }) => {
    const [own, tinted] = [values, tints].map((all) => all.slice(start, stop).filter((each) => each != null));
    const text = own.length ? `${fold && scale.combine === largest ? "≤ " : ""}${scale.write(scale.combine(own))}` : tinted.length ? "fused" : "";
    return { text, strength: tinted.length ? scale.strength(largest(tinted), most) : 0 };
  };
  return { of, legend: [scale.about, html("span", { class: "wb-ramp" }), scale.write(most)] };
}

// A kernel's time stands at the first of its nodes. `boxesOf` gives those.
function timeHeat(count, kernels, boxesOf) {
  const [values, tints] = [Array(count).fill(null), Array(count).fill(null)];
  for (const kernel of kernels) {
    const boxes = boxesOf(kernel.nodes);
    const lead = boxesOf([kernel.name])[0] ?? boxes[0];
    if (lead != null) values[lead] += kernel.median_ms;
    for (const box of boxes) tints[box] += kernel.median_ms;
  }
  return heatOf("time", values, tints);
}
