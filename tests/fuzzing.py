"""Mutated files of our own for our parsers. It runs as a process, under a cap on memory, and on time for each file."""

import io
import random
import resource
import signal
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import workbench as wb
from tests.helpers import noise, small_network
from tests.runtime.networks import branches

MOST_BYTES, MOST_SECONDS = 4 * 2**30, 20
NUMBERS = [
    b"0",
    b"-1",
    b"2147483648",
    b"99999999999999999999",
    b"1e999",
    b"null",
    b"[]",
    b'""',
    b"\xff\xff\xff\xff\x0f",
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Weights take most of a file, and their values are of no interest. Structure has letters and small numbers.
        at = max(
            (rng.randrange(len(data) or 1) for _ in range(4)), key=lambda at: sum(b < 128 for b in data[at : at + 12])
        )
        span = slice(at, at + rng.choice([1, 1, 1, 2, 8, 60]))
        data[span] = rng.choice(
            [rng.randbytes(1), b"", 2 * data[span], rng.choice(NUMBERS), bytes(b ^ 1 for b in data[span])]
        )
    return bytes(data[: rng.randrange(len(data) or 1)] if rng.random() < 0.03 else data)


def mutated_member(data, rng):
    """With its checksum mended, or the archive's own check would catch them all."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        victim = rng.choice(old.namelist()[:3])
        for name in old.namelist():
            new.writestr(name, mutated(old.read(name), rng) if name == victim else old.read(name))
    return file.getvalue()


def use_model(path):
    wb.save(wb.optimize(wb.load(path)).model, path.with_name("out.onnx"))
    path.with_name("out.onnx").unlink()


def use_function(path):
    wb.runtime.load(path).run({"x": noise(1, 3, 12, 12)})


def main(kind, first, count):
    if sys.platform == "linux":  # the only system whose limit covers mapped memory
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    warnings.simplefilter("ignore")
    outcomes = {"opened": 0, "refused": 0}
    with tempfile.TemporaryDirectory() as folder:
        path, originals = Path(folder, f"m.{kind}"), []
        for proto in (small_network(), *[branches(0)] * (kind != "wbf")):
            model = wb.load(proto)
            wb.compile(wb.prune(model, 0.9).model).save(path) if kind == "wbf" else wb.save(model, path)
            originals.append(path.read_bytes())
        for seed in range(first, first + count):
            print(f"seed {seed}", flush=True)
            rng = random.Random(seed)
            mutate = mutated_member if kind == "wbf" and rng.random() < 0.85 else mutated
            path.write_bytes(mutate(rng.choice(originals), rng))
            signal.alarm(MOST_SECONDS)
            try:
                (use_function if kind == "wbf" else use_model)(path)
                outcomes["opened"] += 1
            except wb.WorkbenchError:
                outcomes["refused"] += 1
    print(*outcomes.values())


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
