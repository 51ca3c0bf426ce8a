"""What can be known of a GPU's code without one. The models have **random weights**, and real layers' sizes."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from benchmarks import cuda
from benchmarks._results import Results
from tests.backends.test_halves import narrowed
from tests.backends.test_integers import INT4, numbers
from tests.cuda.helpers import IS_SIMULATED
from tests.decoders import encoder
from tests.helpers import DATA, ROOT, assert_same, noise, parse, reference, small_network

SHARED_BYTES = {"sm_80": 163 * 1024, "sm_89": 99 * 1024, "sm_90": 227 * 1024}
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "image_size": 32, "num_labels": 10}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name: the file, the batch, and the types in its tensor cores' instructions."""
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "BATCHES", (2,))
        vit = cuda.subject_for(folder, {"num_hidden_layers": 1}).models
    text = """g (float[N,197,768] x) => (y) { w = DequantizeLinear<axis=0, block_size=32>(n, s)
        q = QuantizeLinear(x, one, zero)  d = DequantizeLinear(q, one, zero)  y = MatMul(d, w) }"""
    nibbles = parse(text, 21, n=numbers(INT4, 768, 768), s=noise(24, 768), one=np.float32(1), zero=np.uint8(9))
    found = {
        "float16": (vit["float16"], 32, ".f32.f16.f16"),
        "int8": (vit["int8"], 32, ".s32.s8.s8"),
        "int4": (wb.load(nibbles), 1, ".s32.s8.s8"),
        "bfloat16": (wb.load(narrowed(encoder(), "bfloat16")[0]), 2, ".f32.bf16.bf16"),
        "float32": (wb.load(small_network()), 1, None),
    }
    for name, (model, *_) in found.items():
        wb.save(model, folder / f"{name}-whole.onnx")
    return {name: (folder / f"{name}-whole.onnx", *more) for name, (_, *more) in found.items()}


@pytest.mark.slow
def test_tensor_cores_within_shared_memory_and_without_spills(models, tmp_path):
    """In processes of their own, since one that interprets kernels cannot compile them."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    for isa, limit in SHARED_BYTES.items():
        command = [
            sys.executable,
            "-m",
            "tests.cuda.ahead_of_time",
            isa,
            *(str(x) for own in models.values() for x in own[:2]),
        ]
        said = subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        for (name, (*_, types)), kernels in zip(models.items(), json.loads(said), strict=True):
            products = [x for x in kernels if x["kind"].startswith(("product", "window", "attention"))]
            assert products, (isa, name)
            assert [x for x in kernels if x["shared"] > limit or x["stack"]] == [], (isa, name)
            for kernel in products:
                assert bool(kernel["products"]) == ("tensor cores" in kernel["kind"]) == bool(types), (
                    isa,
                    name,
                    kernel,
                )
                assert all(types in each for each in kernel["products"]), (isa, name, kernel)
            if name in ("float16", "int8"):  # all but the classifier have rows enough for Hopper's own instruction
                assert all(x["loads_ahead"] for x in products if "attention" not in x["kind"]), (isa, name)
                assert all(x["products"][0].startswith("wgmma") == (isa == "sm_90") for x in products[:-1]), (isa, name)


@pytest.fixture(scope="module")
def small_vit(tmp_path_factory):
    pytest.importorskip("transformers")
    return cuda.subject_for(tmp_path_factory.mktemp("vit"), SMALL | {"num_hidden_layers": 2})


@pytest.mark.slow
def test_a_transformers_block_is_seven_launches(small_vit):
    fn = wb.compile_without_constants(small_vit.models["float16"], backend="cuda")
    block = ["reduction", "product", "attention", "product", "reduction", "product", "product"]
    assert [kernel.kind.removesuffix(", tensor cores") for kernel in fn.kernels][2:-3] == 2 * block
    cuda.counts(results := Results("cuda"), small_vit, (1,))
    assert ([len(rows) for rows in results.tables.values()], results.faults) == ([2], 0)


@pytest.mark.slow
def test_the_benchmark_checks_its_results_and_saves_them(small_vit, tmp_path):
    import torch

    with torch.no_grad():
        record = cuda.measure(replace(small_vit, pictures=small_vit.pictures[:3], labels=np.arange(3)), (2,), 0.01)
    assert [(row["engine"], row["agrees"]) for row in record.tables["calls"]][1:] == [("float16", True), ("int8", True)]
    assert ("simulated" in str(record)) == IS_SIMULATED
    (tmp_path / "images").mkdir()
    results = cuda.publish(record, tmp_path / "gpu.json", tmp_path)
    assert (results.failures, "| Ours, int8 | 2 |" in str(results)) == ([], True)
    assert (tmp_path / cuda.FIGURE).exists()
    assert wb.measure.Record.load(tmp_path / "gpu.json") == record


@pytest.mark.slow
def test_the_pages_examples_run(monkeypatch, capsys):
    if IS_SIMULATED:
        monkeypatch.setattr("torch.Tensor.cuda", lambda tensor: tensor)
    *on_a_gpu, named = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/cuda.md").read_text(encoding="utf-8"), re.DOTALL
    )
    exec("\n".join(on_a_gpu), scope := {})
    assert_same(
        {"logits": scope["logits"].cpu().numpy()},
        reference(scope["model"], {"image": scope["image"].cpu().numpy()}),
        1e-2,
    )
    assert "tl.dot(" in capsys.readouterr().out
    command = [sys.executable, "-c", f"import workbench as wb\nmodel = wb.load('fashion-vit')\n{named}"]
    said = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, check=True)
    assert b".target sm_90" in said.stdout


def test_the_figure_says_what_its_bars_show():
    record = wb.measure.Record.load(DATA / "records" / "gpu-v1.json")
    figure, (peer, *ours) = wb.plots.gpu(record), record.tables["calls"][3:]
    assert [bar.get_width() for bar in figure.axes[-1].patches] == [row["median_ms"] for row in (peer, *ours)]
    assert f"takes {min(row['median_ms'] for row in ours):,.2f} ms" in " ".join(x.get_text() for x in figure.texts)
