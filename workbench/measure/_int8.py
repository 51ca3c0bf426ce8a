"""The peers' own int8: made from a float model by their quantisers, and run by them."""

from __future__ import annotations

import hashlib
import importlib.util
import pickle
import subprocess
import weakref
from collections.abc import Iterable
from pathlib import Path

import onnx

from workbench._errors import WorkbenchError, in_short, missing_extra
from workbench._progress import tell
from workbench._staging import scratch_folder
from workbench.compress._samples import Samples
from workbench.graph._model import Model
from workbench.graph._nodes import is_op
from workbench.graph._opset import with_opset
from workbench.graph._session import refuse_sticks
from workbench.graph.io._load import load_proto
from workbench.graph.io._save import save
from workbench.measure import _quantisers
from workbench.measure._engines import INT8, PEER, Engine, OpenVino, has_openvino, open_engine
from workbench.measure._private import impersonal
from workbench.measure._process import how_it_ended, python, start
from workbench.runtime._feeds import Feeds, Shapes

Files = dict[str, bytes]  # by suffix
_QUANTISED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
# Quantising takes far longer than timing. So while a model lives, each peer's last result for it is kept.
_made: weakref.WeakKeyDictionary[Model, dict[str, tuple[str, Files]]] = weakref.WeakKeyDictionary()


class PeersInt8:
    def __init__(self, original: Model, calibration: Iterable[Feeds]) -> None:
        refuse_sticks(original._ir.graph)
        if any(is_op(node, *_QUANTISED) for node in original._ir.graph.all_nodes()):
            raise WorkbenchError(
                "The peers make their int8 from a float model, and this one is quantised. "
                "Give the float one as original= to benchmark, or first to compare_models."
            )
        samples = list(Samples(original._ir, calibration, views=False).given)  # those that wb.quantize would take
        self._original, self._samples, self.count = original, samples, len(samples)
        digest = hashlib.sha256()
        for name, array in (item for feeds in samples for item in feeds.items()):
            digest.update(repr((name, array.shape)).encode() + array.tobytes())
        self._digest = digest.hexdigest()

    def quantise(self, name: str) -> Files:
        made = _made.setdefault(self._original, {})
        if name not in made or made[name][0] != self._digest:
            made[name] = self._digest, self._run_quantiser(name)
        return made[name][1]

    def open(self, name: str, shapes: Shapes, threads: int) -> Engine:
        files = self.quantise(name)
        if INT8[name] == PEER:
            return open_engine(PEER, load_proto(onnx.load_from_string(files[".onnx"])), shapes, threads, None)
        return OpenVino(self._original, shapes, threads, (files[".xml"], files[".bin"]))

    def _run_quantiser(self, name: str) -> Files:
        if INT8[name] != PEER and not (has_openvino() and importlib.util.find_spec("nncf")):
            raise missing_extra("OpenVINO and NNCF", "openvino")
        try:
            with scratch_folder() as folder:
                # A scale for each channel needs opset 13.
                save(Model(with_opset(self._original.to_ir(), 13), self._original._label), folder / "float.onnx")
                (folder / "feeds.pickle").write_bytes(pickle.dumps(self._samples))
                if status := _run(INT8[name], _kind_of(self._original), folder):
                    said = folder / "error.txt"
                    why = said.read_text("utf-8") if said.exists() else f"its process {how_it_ended(status)}."
                    raise WorkbenchError(f"'{name}' cannot quantise the model: {in_short(impersonal(why))}")
                return {path.suffix: path.read_bytes() for path in folder.glob("int8.*")}
        except OSError as error:
            raise WorkbenchError(f"'{name}' cannot use temporary files: {error.strerror}.") from error


def _kind_of(model: Model) -> str:
    """Both peers treat a transformer differently. With their defaults, MiniLM's outputs are noise."""
    nodes = list(model._ir.graph.all_nodes())
    attends = any(is_op(node, "Softmax") and node.outputs[0].consumers() for node in nodes)
    return "transformer" if attends and any(is_op(node, "MatMul") for node in nodes) else "other"


def _run(peer: str, kind: str, folder: Path) -> int:
    """However this call ends, the process has ended too."""
    tell("Quantising")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with start(python(_quantisers.__file__, peer, kind), cwd=folder, **quiet) as child:
        try:
            return child.wait()
        finally:
            child.kill()
