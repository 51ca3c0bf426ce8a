"""How quickly the explorer answers, as Chromium sees it in JupyterLab, and whether its kernel grows."""

import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from tests.helpers import parse, print_targets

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
TOGGLE = ["at('fold-batch-norm').click()", "explorer.dataset.state !== 'working'"]
SLIDE = "at('Zeros').value = {}; at('Zeros').dispatchEvent(new Event('change'))"
RESIDENT = "import gc, psutil; explorer.wait(); gc.collect(); print('resident', {}, psutil.Process().memory_info().rss)"


def irregular_graph(count):
    """With no block that repeats, and edges that skip."""
    rng, lines = np.random.default_rng(0), []
    for at in range(1, count + 1):
        op = rng.choice(["Abs", "Add", "Identity", "Mul", "Neg", "Relu", "Sub", "Tanh"])
        other = f", v{max(at - rng.integers(2, 12), 0)}" if op in ("Add", "Mul", "Sub") else ""
        lines.append(f"v{at} = {op}(v{at - 1}{other})")
    return parse(f"irregular (float[1,8] v0) => (float[1,8] v{count}) {{ {' '.join(lines)} }}")


def row(what, seconds, most):
    median = statistics.median(seconds)
    return what, f"{median:.2f} s ({min(seconds):.2f}-{max(seconds):.2f})", f"{most} s", median < most


def rows(mobilenet, page, lab, folder):
    from playwright.sync_api import expect

    from tests.widgets.browser import open_cells, run_cell

    def settle():
        expect(page.locator(".wb-explorer").last).to_have_attribute("data-state", "done")

    def resident(cell):
        run_cell(page, cell)
        return int(page.get_by_text(re.compile(rf"^resident {cell} \d+")).inner_text().split()[2])

    def after_settling(*arguments):
        settle()
        return page.evaluate(TIMED, list(arguments))

    onnx.save(irregular_graph(5000), large := folder / "large.onnx")
    first = f"import workbench as wb; explorer = wb.explore(wb.load({str(mobilenet)!r})); explorer"
    last = f"explorer.close(); explorer = wb.explore(wb.load({str(large)!r})); explorer"
    open_cells(page, lab, folder, first, RESIDENT.format(1), RESIDENT.format(2), *[last] * 3)
    run_cell(page, 0)
    yield row("A toggle redraws", [after_settling(*TOGGLE) for _ in range(6)], 0.5)
    shows_latency = "/ms/.test(at('Latency').textContent)"
    yield row(
        "A new sparsity shows its latency",
        [after_settling(SLIDE.format(s), shows_latency) for s in (0.5, 0.6, 0.7, 0.8, 0.9)],
        2,
    )

    after_settling(SLIDE.format(0), "true")
    for _ in range(10):
        page.evaluate(TIMED, TOGGLE)
    before = resident(1)
    yield row("A toggle redraws, during a measurement", [page.evaluate(TIMED, TOGGLE) for _ in range(100)], 0.5)
    after = resident(2)
    yield (
        "The kernel after those 100 toggles",
        f"{after / 1e6:.0f} MB, from {before / 1e6:.0f} MB",
        "within 5%",
        after < 1.05 * before,
    )

    seconds = []
    for cell in range(3, 6):
        start = time.perf_counter()
        run_cell(page, cell)
        page.locator(".jp-CodeCell").nth(cell).get_by_text("Before: 5000 nodes").wait_for()
        seconds.append(time.perf_counter() - start)
        settle()
    yield row("5,000 nodes load and open", seconds, 3)


def main(mobilenet):
    from tests.widgets.browser import browsing, serving

    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as lab, browsing() as page:
        return print_targets(rows(mobilenet.absolute(), page, lab, Path(folder)))
