"""Language models with a cache: their export beside transformers itself, their feeds, and what is done with them."""

from unittest import mock

import numpy as np
import pytest

import workbench as wb
from tests.helpers import assert_same, op_types, reference, session, weights_of

pytestmark = pytest.mark.slow
torch, transformers, tokenizers = map(pytest.importorskip, ("torch", "transformers", "tokenizers"))

WORDS, WIDTH = 600, 32  # a table too large for folding to copy
COMMON = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.2}
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "intermediate_size": 64, "tie_word_embeddings": True}
CONFIGS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 3},
    "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 16},
    "bloom": {"hidden_size": WIDTH, "n_layer": 2, "n_head": 4},  # it takes no positions
    "openai-gpt": {"n_embd": WIDTH, "n_layer": 1, "n_head": 4, "n_positions": 16},  # nor this a cache
}
CACHED = list(CONFIGS)[:-1]
ROWS = np.random.default_rng(0).integers(1, WORDS, (3, 9))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives the network of a kind, its export, and feeds for a few texts."""
    made = {}

    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        transformers.set_seed(0)
        config = transformers.AutoConfig.for_model(kind, **COMMON, **CONFIGS[kind])
        (network := transformers.AutoModelForCausalLM.from_config(config).eval()).save_pretrained(folder)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(WORDS)}, "0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        words.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text("{}")
        texts = [" ".join(map(str, row)) for row in np.random.default_rng(1).integers(WORDS, size=(4, 10))]
        with mock.patch("huggingface_hub.hf_hub_download", lambda _, file: str(folder / file)):
            model = wb.load("hf://owner/model")
            return network, model, wb.zoo.texts(model, texts)

    return lambda kind: made[kind] if kind in made else made.setdefault(kind, make(kind))


def logits_of(network, row):
    return network(torch.tensor(row[None])).logits.detach().numpy()[0]


@pytest.mark.parametrize("kind", CACHED)
def test_padded_batches_in_steps_match_each_text_alone(exported, kind):
    network, model, _ = exported(kind)
    mask, opened, logits = np.ones_like(ROWS), session(model), []
    mask[1, :2] = 0
    mask[2, 3 : 9 if kind == "mistral" else 5] = 0  # a window would count a gap, as it does in transformers
    feeds = wb.measure.example_feeds(model, {"input_ids": (3, 5)})
    for start, stop in ((0, 5), (5, 6), (6, 9)):
        step, *cache = opened.run(None, feeds | {"input_ids": ROWS[:, start:stop], "attention_mask": mask[:, :stop]})
        feeds = dict(zip([each.name for each in opened.get_inputs()[2:]], cache, strict=True))
        logits.append(step)
    logits = np.concatenate(logits, 1)
    assert np.isfinite(logits).all()
    for row, own, kept in zip(ROWS, logits, mask > 0, strict=True):
        assert_same({"y": own[kept]}, {"y": logits_of(network, row[kept])}, 1e-4)


@pytest.mark.parametrize("kind", CACHED)
def test_each_present_is_one_concat_and_the_table_is_stored_once(exported, kind):
    graph = (model := exported(kind)[1]).to_ir().graph
    parts = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    assert [x.name for x in graph.inputs] == ["input_ids", "attention_mask", *(f"past_key_values.{x}" for x in parts)]
    assert [x.name for x in graph.outputs] == ["logits", *(f"present.{x}" for x in parts)]
    assert (str(graph.inputs[1].shape), graph.inputs[2].shape[2].value) == ("[N,total]", "past")
    for past, present in zip(graph.inputs[2:], graph.outputs[1:], strict=True):
        node = present.producer()
        assert (node.op_type, node.inputs[:-1], node.attributes.get_int("axis") % 4) == ("Concat", (past,), 2)
    assert {"If", "ScatterND", "GatherND"}.isdisjoint(op_types(model))
    for each in (model, wb.optimize(model).model, wb.quantize(model).model):
        assert sum(x.size == WORDS * WIDTH for x in weights_of(each).values()) == 1


def test_a_model_that_has_no_cache_is_exported_without(exported):
    network, model, (feeds, *_) = exported("openai-gpt")
    assert list(feeds) == ["input_ids", "attention_mask"]
    assert_same(reference(model, feeds), {"logits": logits_of(network, feeds["input_ids"][0])[None]}, 1e-4)


def test_perplexity_is_that_of_transformers(exported):
    network, model, texts = exported("llama")
    ids = torch.tensor(np.concatenate([feeds["input_ids"] for feeds in texts]))
    expected = pytest.approx(network(ids, labels=ids).loss.exp().item(), rel=1e-4)
    assert wb.measure.perplexity(model, texts) == expected
    assert wb.measure.perplexity(wb.compile(model, {k: x.shape for k, x in texts[0].items()}), texts) == expected


@pytest.mark.parametrize(
    "shrink",
    [
        lambda model, texts: wb.quantize(model, calibration=texts),
        lambda model, texts: wb.quantize(model, weights="int4", calibration=texts),
        lambda model, texts: wb.prune(model, 0.3, calibration=texts),
        lambda model, texts: wb.prune(model, 0.2, calibration=texts, pattern="channels"),
        lambda model, texts: wb.retrain(model, texts, 0.3, epochs=1),
    ],
    ids=["int8", "int4", "prune", "channels", "retrain"],
)
def test_reports_go_by_the_logits(exported, shrink):
    _, model, texts = exported("llama")
    result = shrink(model, texts)
    both = [[reference(each, feeds)["logits"] for each in (model, result.model)] for feeds in texts]
    assert result.report.drift == pytest.approx(max(np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in both), 1e-3)


def test_attention_over_a_cache_stays_float_unless_it_is_asked_for(exported):
    model = exported("llama")[1]
    assert ["cache" in why for why in wb.quantize(model).report.stayed_float.values()] == [True] * 4
    assert wb.quantize(model, layers="all").report.stayed_float == {}


def test_a_search_goes_by_the_logits(exported):
    _, model, texts = exported("llama")
    report = wb.accelerate(model, texts[:2], texts[2:], agreement=0.1, minutes=0.1, ways=["int8"]).report
    assert dict(report.compared) == {"logits": "top"}
    assert len(report.candidates) > 1
