import os
import socket
from pydoc_data.topics import topics

import nbformat
import numpy as np
import onnx
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output
from PIL import Image

from tests import notebooks
from tests.helpers import ROOT, noise, parse
from tests.illustrations import MEASUREMENTS
from tests.notebooks import NOTEBOOKS, code_cells, faults
from workbench.publish._post import ABOUT

BRIEFLY = (ROOT / "tests" / "briefly.py").read_text(encoding="utf-8")


def number(path):
    return path.name[:2]


def execute(notebook, folder, *first):
    notebook.cells[:0] = map(new_code_cell, first)
    notebooks.execute(notebook, folder)
    state = notebook.metadata.get("widgets", {}).get("application/vnd.jupyter.widget-state+json", {}).get("state", {})
    texts = [widget["state"].get("value", "") for widget in state.values() if widget["model_name"] == "HTMLModel"]
    assert not any("Error:" in text for text in texts)
    assert not list(faults(notebooks.tidy(notebook)))
    return [output.get("data", {}) for cell in code_cells(notebook) for output in cell.outputs]


def in_place_of_the_hub(folder):
    """A cell that makes every repository a tiny Llama with random weights."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=300, num_key_value_heads=2, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator(
        topics.values(), tokenizers.trainers.WordLevelTrainer(vocab_size=300, special_tokens=["?"])
    )
    words.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    return (
        "import huggingface_hub, os\nhuggingface_hub.hf_hub_download = lambda _, file: os.path.abspath(f'hub/{file}')"
    )


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=number)
def test_runs_offline_from_a_fresh_kernel(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    assert any("image/png" in data for data in execute(nbformat.read(path, 4), tmp_path, BRIEFLY))


@pytest.mark.slow
def test_the_decoders_notebook_with_a_hub(tmp_path):
    (path,) = (each for each in NOTEBOOKS if number(each) == "12")
    execute(notebook := nbformat.read(path, 4), tmp_path, in_place_of_the_hub(tmp_path / "hub"))
    assert any(x.get("text", "").startswith("int8: A compiler") for cell in code_cells(notebook) for x in cell.outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", [*filter(notebooks.takes_a_file, NOTEBOOKS)], ids=number)
def test_runs_on_the_readers_own_model(path, tmp_path):
    """Its names, its size and its classes are not the bundled ones'. A symbolic side is taken as 224."""
    text = """mine (float[batch,3,height,width] pixels) => (float[batch,4] scores) {
        a = Conv<strides=[8,8]>(pixels, t)  b = Conv(a, u)  c = Relu(b)  d = Conv(c, v)  e = Erf(d)
        f = GlobalAveragePool(e)  g = Flatten(f)  scores = MatMul(g, w) }"""
    shapes = {"t": (16, 3, 3, 3), "u": (32, 16, 1, 1), "v": (16, 32, 1, 1), "w": (16, 4)}
    onnx.save(parse(text, **{name: noise(*shape) / 4 for name, shape in shapes.items()}), tmp_path / "mine.onnx")
    images, rng = "None", np.random.default_rng(0)
    if notebooks.needs_labels(path):
        images = 'wb.zoo.pictures("photos", size=224, mean=0.5, std=0.5, input="pixels")'
        for index in range(40):
            (label := tmp_path / "photos" / f"{index % 4}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8)).save(label / f"{index}.png")
    notebook = notebooks.with_model(path, "mine.onnx", images)
    # These take long, and are about generated models whatever the reader's is.
    notebook.cells = [cell for cell in notebook.cells if "generated-model" not in cell.metadata.get("tags", ())]
    notebook.cells.append(new_code_cell("model"))
    assert "mine.onnx: " in execute(notebook, tmp_path, BRIEFLY)[-1]["text/html"]


def test_all_that_load_a_model_take_the_readers():
    assert [number(each) for each in NOTEBOOKS if not notebooks.takes_a_file(each)] == ["05", "07", "11", "12"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=number)
def test_it_is_saved_with_the_outputs_of_its_code(path):
    notebook = nbformat.read(path, 4)
    assert notebook.metadata.get("outputs_of") == notebooks.digest(notebook), "Run `python start.py notebooks`."
    if os.environ.get("CI"):  # in a working copy, the reader may well have run it
        assert any("image/png" in x.get("data", {}) for cell in code_cells(notebook) for x in cell.outputs)
        assert not list(faults(notebook))


@pytest.mark.parametrize(
    ("text", "is_fault"),
    [
        ("Saved in /home/ada/model.onnx", True),
        (r"C:\Users\ada\model.onnx", True),
        (f"<td>{ROOT}</td>", True),
        (f"worker on {socket.gethostname()}", True),
        ("Looking in https://mirror.example/simple", True),
        ("/model/layers.0/mlp/Div: 3 GB/s", False),
    ],
)
def test_paths_and_hosts_are_found(text, is_fault):
    for output in (new_output("stream", text=text), new_output("display_data", {"text/html": text})):
        assert any(faults(new_notebook(cells=[new_code_cell(outputs=[output])]))) == is_fault


def test_the_saved_measurements_are_those_that_the_post_reads():
    assert {path.stem for path in MEASUREMENTS.glob("*.json")} - {"gpu"} == set(ABOUT)
