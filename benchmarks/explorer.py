"""How quickly the explorer answers, as Chromium sees it in JupyterLab, and whether its kernel grows."""

import itertools
import re
import tempfile
import time
from pathlib import Path

import onnx

from benchmarks._results import Results
from benchmarks._table import from_runs, size, target
from tests.helpers import irregular_graph
from workbench._timing import QUARTILES
from workbench.passes import available

# From an action to the frame after the page shows what is waited for.
TIMED = """async ([action, done]) => {
  const frame = () => new Promise(requestAnimationFrame), start = performance.now();
  const explorer = document.querySelector(".wb-explorer");
  const at = (label) => explorer.querySelector(`[aria-label="${label}"]`);
  eval(action);
  do await frame(); while (!eval(done));
  await frame();
  return (performance.now() - start) / 1000;
}"""
DRAWN = "!['working', 'blocked'].includes(explorer.dataset.state)"
SLIDE = "at('Zeros').value = {}; at('Zeros').dispatchEvent(new Event('change'))"
RESIDENT = "import gc, psutil; explorer.wait(); gc.collect(); print('resident', {}, psutil.Process().memory_info().rss)"
SMOLLM = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
# A model, a pass, the number of toggles, and the target.
TOGGLED = [
    ("Bundled MobileNetV2", "fashion-mobilenetv2", "fold-batch-norm", 24, 0.2),
    ("SmolLM2", SMOLLM, "simplify-shapes", 24, 1),
    ("SmolLM2", SMOLLM, "batched-matmul-flags", 24, 1),
]


def toggling(name):
    return [f"at('{name}').click()", DRAWN]


def add(results, what, model, seconds, most):
    low, middle, high = (from_runs({"": seconds})[""][key] / 1e3 for key in QUARTILES)
    row = {"Action": what, "Model": model, "Seconds (quartiles)": f"{middle:.2f} ({low:.2f}-{high:.2f})"}
    row |= {"Slowest": f"{max(seconds):.2f}", "Target": target(f"{most} s", middle < most) if most else "-"}
    results.add("Response times", row)


def measure(results, mobilenet, page, lab, folder):
    from playwright.sync_api import expect

    from tests.widgets.browser import open_cells, run_cell

    def settle():
        expect(page.locator(".wb-explorer").last).to_have_attribute("data-state", "done")

    def close(cell):
        run_cell(page, cell)
        page.locator(".jp-CodeCell").nth(cell).get_by_text("closed", exact=True).wait_for()

    def resident(cell):
        run_cell(page, cell)
        return int(page.get_by_text(re.compile(rf"^resident {cell} \d+")).inner_text().split()[2])

    onnx.save(irregular_graph(5000), large := folder / "large.onnx")
    first = f"import workbench as wb; explorer = wb.explore(wb.load({str(mobilenet)!r})); explorer"
    last = f"explorer = wb.explore(wb.load({str(large)!r})); explorer"
    others = [f"explorer = wb.explore(wb.load({source!r})); explorer" for _, source, *_ in TOGGLED]
    reopening = [cell for each in (*[last] * 3, *others) for cell in ("explorer.close(); print('closed')", each)]
    open_cells(page, lab, folder, first, *map(RESIDENT.format, (1, 2, 3)), *reopening)
    run_cell(page, 0)
    settle()
    shows_latency = "/ms|µs/.test(at('Latency').textContent)"
    seconds = [page.evaluate(TIMED, [SLIDE.format(share), shows_latency]) for share in (0.5, 0.6, 0.7, 0.8, 0.9)]
    add(results, "A new sparsity shows its latency", "MobileNetV2", seconds, 2)

    page.evaluate(TIMED, [SLIDE.format(0), "true"])
    for _ in range(10):
        page.evaluate(TIMED, toggling("fold-batch-norm"))
    sizes, seconds = [resident(1)], []
    for cell in (2, 3):
        seconds += [page.evaluate(TIMED, toggling("fold-batch-norm")) for _ in range(100)]
        sizes.append(resident(cell))
    add(results, "A toggle redraws, and cancels a measurement", "MobileNetV2", seconds, 0.2)
    row = {f"After {count} toggles": size(each) for count, each in zip((10, 110, 210), sizes, strict=True)}
    row["Target"] = target("The last two within 2%", sizes[2] < 1.02 * sizes[1])
    results.add("The Jupyter kernel's memory, with MobileNetV2", row)

    times = {"Before: 5,000 nodes": [], "After: ": []}
    for cell in (4, 6, 8):
        close(cell)
        start = time.perf_counter()
        run_cell(page, cell + 1)
        for text, seconds in times.items():
            page.locator(".jp-CodeCell").nth(cell + 1).get_by_text(text).wait_for()
            seconds.append(time.perf_counter() - start)
    add(results, "A file loads, and its graph shows", "5,000 nodes", times["Before: 5,000 nodes"], 3)
    add(results, "The same, until the passes' result shows too", "5,000 nodes", times["After: "], None)

    def after_a_pause(turn, name):
        page.wait_for_timeout(100 * (turn // 2 % 6) ** 2)  # so that it meets each phase of the background work
        return page.evaluate(TIMED, toggling(name))

    for cell, (model, _, name, count, most) in zip(itertools.count(10, 2), TOGGLED, strict=False):
        close(cell)
        run_cell(page, cell + 1)
        page.locator(".jp-CodeCell").nth(cell + 1).get_by_text("After: ").wait_for(timeout=600_000)
        seconds = [after_a_pause(turn, name) for turn in range(count)]
        for first, way in enumerate(("off", "on") if name in available() else ("on", "off")):
            add(results, f"Turning `{name}` {way} redraws", model, seconds[first::2], most)


def main(mobilenet):
    from tests.widgets.browser import browsing, serving

    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as lab, browsing(height=1100) as page:
        measure(results := Results("explorer"), mobilenet.absolute(), page, lab, Path(folder))
    yield results
