"""Models from the Hugging Face hub. Only JSON, safetensors and ONNX are read, so nothing that is downloaded is run."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path, PurePosixPath

from workbench._errors import WorkbenchError, in_short
from workbench._progress import progress
from workbench._staging import scratch_folder
from workbench.backends._cache import cache_root
from workbench.graph._model import Model
from workbench.graph.io._binary import parse_without_weights
from workbench.graph.io._load import load_file
from workbench.graph.io._save import save
from workbench.graph.io._side_files import side_files_of
from workbench.passes._pipeline import optimize
from workbench.zoo._processors import SETTINGS, preprocessing_on_hub
from workbench.zoo._repository import PREFIX, NotDownloaded, Repository, is_within, need_transformers, split
from workbench.zoo._resnet import resnet
from workbench.zoo._timm import OWNER, export_timm, has_timm, is_timm, need_timm

MOBILENET, RESNET, VIT = "google/mobilenet_v2_1.0_224", "microsoft/resnet-50", "google/vit-base-patch16-224"
GPT2, MINILM = "openai-community/gpt2", "Xenova/all-MiniLM-L6-v2"
_ONNX_FILES = {MINILM: "onnx/model.onnx"}
_WEIGHTS = "model.safetensors"
# Most of a traced decoder's nodes work out sizes. Our folding also leaves a tied embedding as one tensor.
_TIDYING = ("dead-nodes", "identities", "fold-constants", "simplify-shapes", "common-subexpressions")


def load_from_hub(name: str) -> Model:
    repository, file = split(name)
    label = name.removeprefix(PREFIX)
    if file := file or _ONNX_FILES.get(repository.name):
        return Model(load_file(_with_side_files(repository, file))._ir, label)
    if repository.name.startswith(OWNER):  # a missing extra is named before the long download
        need_timm()
    elif repository.name != RESNET and not (has_timm() and is_timm(repository.json("config.json"))):
        need_transformers()
    config, shards = repository.json("config.json"), _shards(repository)
    if repository.name != RESNET:
        exported = _by_timm if is_timm(config) else _by_transformers
        return Model(load_file(exported(repository, shards))._ir, label)
    from safetensors import SafetensorError, numpy

    try:
        weights = {name: array for shard in shards for name, array in numpy.load_file(shard).items()}
        return resnet(weights, config["depths"], label)  # so that it needs no PyTorch
    except (KeyError, OSError, SafetensorError) as error:
        folder = shards[0].parent
        raise WorkbenchError(f"The files of '{repository}' in '{folder}' are not a ResNet's: {error}.") from error


def _shards(repository: Repository) -> list[Path]:
    """The weights are in one file, or in those that an index lists."""
    try:
        return [repository.download(_WEIGHTS)]
    except NotDownloaded:
        if not (index := repository.optional_json(f"{_WEIGHTS}.index.json")):
            raise
    places = index.get("weight_map")
    files = list(places.values()) if isinstance(places, dict) else []
    if not files or not all(isinstance(f, str) and f.endswith(".safetensors") and is_within(f) for f in files):
        raise WorkbenchError(f"'{_WEIGHTS}.index.json' of '{repository}' is not a list of its own safetensors files.")
    return [repository.download(file) for file in sorted(set(files))]


def _with_side_files(repository: Repository, file: str) -> Path:
    from google.protobuf.message import DecodeError

    path = repository.download(file)
    with contextlib.suppress(DecodeError), path.open("rb") as opened:  # loading says what is wrong with it
        for side in filter(is_within, side_files_of(parse_without_weights(opened, path.stat().st_size))):
            repository.download(str(PurePosixPath(file).parent / side))
    return path


def _by_timm(repository: Repository, shards: list[Path]) -> Path:
    sources = [repository.download("config.json"), *shards]
    path = _in_cache(sources, ("torch", "timm"), ("_timm.py", "_modules.py"))
    if not path.is_file():
        with _exporting(repository, path):
            save(export_timm(repository.json("config.json"), shards), path)
    return path


def _by_transformers(repository: Repository, shards: list[Path]) -> Path:
    need_transformers()
    sources = [config := repository.download("config.json"), *shards]
    if is_classifier := "ForImageClassification" in str(repository.json("config.json").get("architectures")):
        with contextlib.suppress(NotDownloaded):
            sources.append(repository.download(SETTINGS))
    path = _in_cache(sources, ("torch", "transformers"), ("_transformers.py", "_causal.py", "_hub.py"))
    if path.is_file():
        return path
    from workbench.zoo import _causal, _transformers

    size = None
    with contextlib.suppress(WorkbenchError):  # then the model's own settings give the size
        size = preprocessing_on_hub(repository)["size"] if is_classifier else None
    with (
        _exporting(repository, path),
        scratch_folder(path.parent) as folder,
        progress(f"Exporting {repository}", total=3) as bar,
    ):
        network, task = _transformers.pretrained(config.parent, size)
        task, is_causal = _causal.with_cache(network, task), task.loader == _transformers.CAUSAL
        bar.update()
        _transformers.export(network, task, raw := folder / "model.onnx", task.needs_dynamo, fold=not is_causal)
        bar.update()
        save(optimize(load_file(raw), passes=_TIDYING).model if is_causal else load_file(raw), path)
    return path


def _in_cache(sources: list[Path], packages: tuple[str, ...], modules: tuple[str, ...]) -> Path:
    """Where the export of these files is kept, for these versions of the exporting packages and of our modules."""
    files = [(str(each.resolve()), each.stat().st_mtime_ns) for each in sources]
    versions = [metadata.version(package) for package in packages]
    recipe = b"".join(Path(__file__).with_name(module).read_bytes() for module in modules)
    return cache_root() / "models" / f"{hashlib.sha256(repr((files, versions, recipe)).encode()).hexdigest()[:32]}.onnx"


@contextlib.contextmanager
def _exporting(repository: Repository, path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except Exception as error:  # timm, transformers, safetensors and the exporters raise what they please
        raise WorkbenchError(f"Cannot export '{repository}': {in_short(error)}") from error
