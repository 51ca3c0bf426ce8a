"""All of ONNX's node test cases. It writes docs/operators.md."""

import collections
import concurrent.futures
import os

import onnx
from tqdm import tqdm

from tests.conformance import CRASHED, LEFT, OURS, REFUSED, UNCHECKED, WAYS, WRONG, cases, verdicts
from tests.helpers import ROOT

PAGE = ROOT / "docs" / "operators.md"


def operator_of(name):
    """A case whose name ends in "expanded" has an operator's function body."""
    nodes = cases().get(name.partition("_expanded")[0], cases()[name]).model.graph.node
    return (
        "Function bodies"
        if "_expanded" in name
        else next((n.op_type for n in reversed(nodes) if n.op_type != "Constant"), "Constant")
    )


def page(results):
    def cells(names):
        counts = {way: collections.Counter(results[name][way] for name in names) for way in WAYS}
        return " | ".join(str(own[OURS] or "") for own in counts.values())

    by_operator = collections.defaultdict(list)
    for name in results:
        by_operator[operator_of(name)].append(name)
    totals = {way: collections.Counter(own[way] for own in results.values()) for way in WAYS}
    meanings = {
        OURS: "Correct: rewritten, folded, or run with no fallback node",
        LEFT: "Correct: left unchanged, or left to ONNX Runtime",
        REFUSED: "Refused with a clear error, and ONNX Runtime fails the case too",
        UNCHECKED: "Not checked: ONNX Runtime fails the case, or its result is random",
        WRONG: "A wrong result, or an error where ONNX Runtime passes",
        CRASHED: "Any other exception",
    }
    heads = "`optimize` | Constant folding | `cpu` | `interpreter` | `cuda`"
    return "\n".join([
        "# Operators",
        "",
        "This page shows how the optimiser and each backend do on ONNX's own test cases.",
        "`python start.py bench --only conformance` generates it,",
        f"from the {len(results):,} node test cases of ONNX {onnx.__version__}.",
        "",
        "- `optimize` runs the default passes on each case.",
        "- Constant folding does the same, after the case's inputs are made constants.",
        "- `cpu`, `interpreter` and `cuda` compile the case for that backend, and run it.",
        "  `cuda` is **simulated** in Triton's interpreter unless there is a GPU.",
        "",
        "A fallback node is a node that the backend leaves to ONNX Runtime.",
        "",
        f"| Cases | {heads} |",
        "|---" * 6 + "|",
        *(f"| {text} | {' | '.join(str(totals[way][kind]) for way in WAYS)} |" for kind, text in meanings.items()),
        "",
        "The next table breaks down the first row by operator.",
        "Test cases pass even their axes and weights as inputs, while many kernels need those to be constants.",
        "So the backends run more of a real model natively than these counts suggest.",
        "The row *Function bodies* counts the cases in which an operator is expanded into its ONNX function.",
        "",
        f"| Operator | Cases | {heads} |",
        "|---" * 7 + "|",
        *(f"| {op} | {len(names)} | {cells(names)} |" for op, names in sorted(by_operator.items())),
        "",
    ])  # fmt: skip


def main(pattern=""):
    names = [name for name in cases() if pattern in name]
    with concurrent.futures.ProcessPoolExecutor(int(os.environ.get("JOBS", 0)) or None) as pool:
        found = tqdm(pool.map(verdicts, names, chunksize=4), "Conformance", len(names), unit=" cases")
        results = dict(zip(names, found, strict=True))
    failed = {
        name: bad for name, own in results.items() if (bad := {w: v for w, v in own.items() if v in (WRONG, CRASHED)})
    }
    print(*(f"{name}: {bad}" for name, bad in failed.items()), f"{len(failed)} of {len(names)} cases failed.", sep="\n")
    if not pattern and "cuda" in WAYS:
        PAGE.write_text(page(results))
    return len(failed)
