"""ViT-B/16 on a GPU, beside PyTorch in float16 with fused attention in a CUDA graph. It also runs the CUDA tests, and
saves the measurement for a notebook. Without a GPU it only counts launches and bytes, and checks real models in
Triton's interpreter. The counts and checks are the results `cuda`, and the times are `gpu`."""

import collections
import contextlib
import copy
import dataclasses
import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import against, ms, target
from benchmarks.encoders import MINILM
from tests.helpers import ROOT, noise, reference, shared_data
from workbench._timing import beside, interleave, speedup
from workbench.measure._machine import describe_machine
from workbench.measure._quality import drift
from workbench.plots._style import image_of
from workbench.runtime._code import Settings
from workbench.runtime._compile import plan_code

VIT, BATCHES, SAMPLES, MOST_LAUNCHES = "google/vit-base-patch16-224", (1, 32), 64, 100
TARGETS = {("float16", 1): 1.0, ("float16", 32): 1.0, ("int8", 32): 1.2}
PEER = "PyTorch, float16"
SAVED, DOCS, FIGURE = ROOT / "notebooks/measurements/gpu.json", ROOT / "docs", "images/gpu.png"


@dataclasses.dataclass
class Subject:
    network: object  # PyTorch's, in float32
    original: wb.Model  # the same, exported
    models: dict
    pictures: np.ndarray
    labels: np.ndarray | None
    settings: dict


def exported(network, folder):
    from workbench.zoo._transformers import Task, export

    task, path = Task.of(network.config), folder / f"{str(network.dtype).removeprefix('torch.')}.onnx"
    name, example, axes = task.inputs["image"]
    export(network, dataclasses.replace(task, inputs={"image": (name, example.to(network.dtype), axes)}), path)
    return wb.load(path)


def subject_for(folder, random_sizes=None):
    """With sizes for its configuration, the weights are random. Pictures are noise then, or if there are no others."""
    import torch
    import transformers

    kind, labels, shared = transformers.ViTForImageClassification, None, shared_data("imagenet")
    if random_sizes is None:
        network = kind.from_pretrained(VIT, attn_implementation="eager").eval()
    else:
        torch.manual_seed(0)
        sizes = {"num_labels": 1000, "architectures": [kind.__name__], "attn_implementation": "eager", **random_sizes}
        network = kind(transformers.ViTConfig(**sizes)).eval()
    if random_sizes is None and shared:
        calibration, scored = (
            wb.zoo.pictures(shared / "labels.csv", split=split, **wb.zoo.preprocessing(VIT))
            for split in ("calibration", "evaluation")
        )
        samples = list(calibration)[:: len(calibration) // SAMPLES][:SAMPLES]
        pictures, labels = np.concatenate([each["image"] for each in scored]), np.asarray(scored.labels)
    else:
        pictures = noise(2 * max(BATCHES), 3, network.config.image_size, network.config.image_size)
        samples, pictures = [{"image": each[None]} for each in pictures[::2]], pictures[1::2]
    models = {"float16": exported(copy.deepcopy(network).half(), folder)}
    models["int8"] = wb.quantize(original := exported(network, folder), calibration=samples).model
    name = VIT if random_sizes is None else f"{'a small ViT' if random_sizes else 'ViT-B/16'} with random weights"
    settings = {"model": name, "inputs": "noise" if labels is None else "photographs"}
    return Subject(network, original, models, pictures, labels, settings)


def counts(results, subject, batches):
    for name, model in subject.models.items():
        for batch in batches:
            code = plan_code(model, {"image": (batch, *subject.pictures.shape[1:])}, Settings("cuda", 1, "sm_90", None))
            launches = [launch for stage in code.stages if stage.program for launch in stage.launches]
            results.check(not code.fallbacks, f"{name}, batch {batch}: no node falls back")
            row = {"Weights": name, "Batch": batch, "Launches": len(launches)}
            row["Target"] = target(f"At most {MOST_LAUNCHES}", len(launches) <= MOST_LAUNCHES)
            row["MB moved"] = f"{sum(x.bytes_moved for x in launches) / 1e6:,.0f}"
            results.add("ViT's launches and memory traffic, counted and not timed", row)


def checks(results, subject, mobilenet):
    """Against ONNX Runtime. A narrow type may stray half as far again from float32 as it does there."""
    picture = {"image": subject.pictures[:1]}
    exact = reference(subject.original, picture)
    trials = [("ViT, float32", subject.original, picture, None), ("ViT, int8", subject.models["int8"], picture, exact)]
    trials.append(("ViT, float16", subject.models["float16"], {"image": picture["image"].astype(np.float16)}, exact))
    if mobilenet:
        network = wb.load(mobilenet)
        in_bytes = wb.quantize(network, calibration=[{"image": each[None]} for each in subject.pictures[1:33]]).model
        trials.append(("MobileNetV2, float32", network, picture, None))
        trials.append(("MobileNetV2, int8", in_bytes, picture, reference(network, picture)))
    if subject.settings["model"] == VIT:  # so the hub can be reached
        encoder = wb.load(MINILM)
        trials.append(("MiniLM, float32", encoder, wb.measure.example_feeds(encoder, {"input_ids": (2, 128)}), None))
    for name, model, feeds, in_float32 in trials:
        fn = wb.compile(model, {key: x.shape for key, x in feeds.items()}, backend="cuda")
        theirs = reference(model, feeds)
        apart = drift(fn.run(feeds), in_float32 or theirs)
        most = 1.5 * drift(theirs, in_float32) if in_float32 else 1e-4
        results.check(not fn.fallback_nodes, f"{name}: no node falls back")
        row = {"Model": name, "Launches": len(fn.kernels), "Relative error": f"{apart:.2g}"}
        row["Limit"] = target(f"{most:.2g}", apart <= most)
        results.add(f"Error against ONNX Runtime in float32, on one input ({fn.report.target})", row)


def in_a_graph(network, example):
    """A function of a batch, and a call with nothing but the replay in it."""
    import torch

    given = example.clone()
    if not given.is_cuda:
        return lambda x: network(x).logits, lambda: network(given)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            network(given)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        logits = network(given).logits

    def function(x):
        given.copy_(x)
        graph.replay()
        return logits.clone()

    return function, graph.replay


def measure(subject, batches, seconds):
    """Each call is waited for. Ours includes its Python and its copies of the input and the output."""
    import torch

    place, calls, kernels = "cuda" if torch.cuda.is_available() else "cpu", [], []
    wait = torch.cuda.synchronize if place == "cuda" else lambda: None
    exact = copy.deepcopy(subject.network).to(place)
    peer = copy.deepcopy(exact).half()
    peer.set_attn_implementation("sdpa")

    def logits_of(function, pictures, batch):
        filled = torch.cat([pictures, pictures[: -len(pictures) % batch]])
        return {"logits": torch.cat([function(x) for x in filled.split(batch)])[: len(pictures)].float().cpu().numpy()}

    pictures = torch.from_numpy(subject.pictures).to(place).contiguous()
    right = logits_of(lambda x: exact(x).logits, pictures, max(batches))
    first, few = {"image": subject.pictures[:1]}, {"logits": right["logits"][:1]}
    most_drift = 1.5 * drift(reference(subject.models["int8"], first), few)
    for batch in batches:
        inputs = {PEER: pictures.half(), "float16": pictures.half(), "int8": pictures}
        functions, timed, rows = {}, {}, {PEER: {}}
        functions[PEER], timed[PEER] = in_a_graph(peer, inputs[PEER][:batch])
        for name, model in subject.models.items():
            feeds = {"image": inputs[name][:batch]}
            fn = wb.compile(model, {"image": feeds["image"].shape}, backend="cuda")
            functions[name] = lambda x, fn=fn: fn.run({"image": x}, on_device=True)["logits"]
            timed[name] = functools.partial(fn.run, feeds, on_device=True)
            rows[name] = {"launches": len(fn.kernels), "fallback_nodes": len(fn.fallback_nodes)}
            rows[name]["compile_s"], alike = sum(fn.report.seconds.values()), collections.defaultdict(list)
            for kernel in fn.kernels.measure(feeds) if place == "cuda" else ():
                alike[re.sub(r"\.\d+/", "/", kernel.name), str(kernel.schedule)].append(kernel.ms)
            for (kernel, schedule), times in alike.items():
                fields = {"name": kernel, "schedule": schedule, "launches": len(times), "ms": sum(times)}
                kernels.append({"engine": name, "batch": batch, **fields})
        timings = interleave({name: lambda call=call: (call(), wait()) for name, call in timed.items()}, seconds)
        for name, row in rows.items():
            found = logits_of(functions[name], inputs[name], batch)
            row |= beside(timings[name], timings[PEER]) | {"drift": drift(found, right)}
            if name == "int8":  # on one picture, about as near to float32 as ONNX Runtime is with this model
                row["agrees"] = drift({"logits": found["logits"][:1]}, few) <= most_drift
            else:
                row["agrees"] = row["drift"] <= 2 * rows[PEER]["drift"]
            if subject.labels is not None:
                row["accuracy"] = float(np.mean(found["logits"].argmax(1) == subject.labels))
            calls.append({"engine": name, "batch": batch, **row})
    machine = describe_machine()
    machine["versions"] |= {name: str(sys.modules[name].__version__) for name in ("torch", "triton", "transformers")}
    settings = subject.settings | {"target": fn.report.target, "seconds": seconds, "samples": len(pictures)}
    return wb.measure.Record("gpu", machine, settings, {"calls": calls, "launches": kernels})


def results_of(record):
    results, settings = Results("gpu", record.created[:10], record.machine), record.settings
    peers = {row["batch"]: row for row in record.tables["calls"] if row["engine"] == PEER}
    for call in record.tables["calls"]:
        engine, batch = call["engine"], call["batch"]
        results.check(call["agrees"], f"{engine}, batch {batch}: the outputs agree with float32's")
        results.check(not call.get("fallback_nodes"), f"{engine}, batch {batch}: no node falls back")
        row = {"Engine": engine if engine == PEER else f"Ours, {engine}", "Batch": batch, "ms": ms(call)}
        row |= against(speedup(call, peers[batch]), TARGETS.get((engine, batch)))
        row |= {"Speed-up": "-"} if engine == PEER else {}
        row["Relative error"] = f"{call['drift']:.2%}"
        row |= {"Top-1": f"{call['accuracy']:.1%}"} if "accuracy" in call else {}
        results.add(f"Latency of {settings['model']}, on {settings['inputs']} ({settings['target']})", row)
    results.notes.append(f"![Each engine's time at each batch]({FIGURE})")
    return results


def publish(record, saved=SAVED, docs=DOCS):
    """Saves the record and its figure, and gives the results for the page."""
    record.save(saved)
    (docs / FIGURE).write_bytes(image_of(wb.plots.gpu(record), "png"))
    return results_of(record)


def main(mobilenet, folder, random_weights):
    import torch

    command = [sys.executable, *"-m pytest tests/cuda -q -p no:benchmark -n auto --maxprocesses=8".split()]
    results, has_gpu = Results("cuda"), torch.cuda.is_available()
    with tempfile.TemporaryDirectory(dir=folder) as temporary, torch.no_grad():
        with subprocess.Popen(command, cwd=ROOT) if has_gpu else contextlib.nullcontext() as tests:
            subject = subject_for(Path(temporary), {} if random_weights else None)
            counts(results, subject, BATCHES)
            checks(results, subject, mobilenet)
        results.check(not (has_gpu and tests.returncode), "the CUDA tests pass")
        yield results
        if not has_gpu or tests.returncode:
            print("The CUDA tests failed," if has_gpu else "There is no GPU,", "so nothing was timed.")
        else:
            yield publish(measure(subject, BATCHES, seconds=5))
