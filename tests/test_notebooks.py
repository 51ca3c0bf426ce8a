import os
import re
import shutil
from pydoc_data.topics import topics

import nbformat
import onnx
import pytest
from nbclient import NotebookClient

from tests.helpers import ROOT, noise, parse

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def execute(notebook, folder):
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    state = notebook.metadata.get("widgets", {}).get("application/vnd.jupyter.widget-state+json", {}).get("state", {})
    texts = [widget["state"].get("value", "") for widget in state.values() if widget["model_name"] == "HTMLModel"]
    assert not any("Error:" in text for text in texts)
    return shown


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


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs_from_a_fresh_kernel(path, tmp_path):
    notebook = nbformat.read(path, 4)
    shutil.copytree(path.parent / "measurements", tmp_path / "measurements")
    if os.environ.get("CI"):  # in a working copy, the reader may well have run it
        assert not any(cell.get("outputs") for cell in notebook.cells), "Commit it without outputs."
    if any("hf_hub_download" in cell.source for cell in notebook.cells):
        notebook.cells.insert(0, nbformat.v4.new_code_cell(in_place_of_the_hub(tmp_path / "hub")))
    widgets = sum(
        bool(re.search(r"wb\.(widgets\.|explore\()", c.source)) for c in notebook.cells if c.cell_type == "code"
    )
    pictures = re.findall(r"\]\((images/.+?)\)", "".join(cell.source for cell in notebook.cells))
    assert sum((path.parent / picture).is_file() for picture in pictures) == widgets  # for readers without a kernel
    assert any("image/png" in data for data in execute(notebook, tmp_path))


def test_the_first_runs_on_the_readers_own_file(tmp_path):
    text = """mine (float[batch,3,height,width] pixels) => (float[batch,4,height,width] masks) {
        a = Conv<pads=[1,1,1,1]>(pixels, u)  b = Conv(a, v)  c = Erf(b)  masks = Conv(c, w) }"""
    onnx.save(parse(text, u=noise(8, 3, 3, 3), v=noise(8, 8, 1, 1), w=noise(4, 8, 1, 1)), tmp_path / "mine.onnx")
    notebook = nbformat.read(NOTEBOOKS[0], 4)
    (cell,) = (cell for cell in notebook.cells if cell.source.count('MODEL = "fashion-mobilenetv2"'))
    cell.source = cell.source.replace('MODEL = "fashion-mobilenetv2"', 'MODEL = "mine.onnx"')
    assert any("mine.onnx: 4 nodes" in data.get("text/html", "") for data in execute(notebook, tmp_path))
