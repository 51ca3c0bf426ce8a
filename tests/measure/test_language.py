"""Perplexity, and feeds and drift for a model with a cache, on a graph that looks up the next token's scores."""

import numpy as np
import pytest

import workbench as wb
from tests.decoders import decoder
from tests.helpers import allocating_less_than, noise, parse, reference
from tests.zoo.test_repositories import NAME, cache, publish_encoder  # noqa: F401
from workbench.measure._quality import drift

SCORES, PAST = 3 * noise(50, 50), "past_key_values.0.key"
CACHES = ("past", "past_key_values"), ("present", "present")


def bigrams(scores=SCORES, size=4):
    text = f"""g (int64[N,T] input_ids, int64[N,total] attention_mask, int64[N,T] position_ids,
                  float[N,1,past,{size}] "{PAST}") => (float[N,1,total,4] "present.0.key", float[N,T,V] logits) {{
        logits = Gather(scores, input_ids) k = Gather(keys, position_ids) new = Unsqueeze(k, one)
        "present.0.key" = Concat<axis=2>("{PAST}", new) }}"""
    return wb.load(parse(text, scores=scores, keys=100 * noise(64, 4), one=np.int64([1])))


def feeds_of(ids, mask=None):
    feeds = wb.measure.example_feeds(bigrams(), {"input_ids": np.shape(ids)}) | {"input_ids": np.array(ids)}
    return feeds if mask is None else feeds | {"attention_mask": np.array(mask)}


def test_each_token_counts_once_and_padding_not_at_all():
    odds = np.exp(SCORES.astype(float)) / np.exp(SCORES.astype(float)).sum(1, keepdims=True)
    padded = feeds_of([[9, 9, 4, 5], [6, 7, 9, 9], [1, 9, 8, 2]], [[0, 0, 1, 1], [1, 1, 0, 0], [1, 0, 1, 1]])
    feeds = [feeds_of([[1, 2, 3]]), padded, feeds_of([[7]])]
    expected = np.prod([odds[pair] for pair in [(1, 2), (2, 3), (4, 5), (6, 7), (1, 8), (8, 2)]]) ** (-1 / 6)
    assert wb.measure.perplexity(bigrams(), iter(feeds)) == pytest.approx(expected)
    assert wb.measure.perplexity(bigrams(SCORES + 1000), feeds) == pytest.approx(expected, 1e-3)


def test_memory_does_not_grow_with_the_texts():
    model, feeds = bigrams(), feeds_of([range(50)])
    wb.measure.perplexity(model, [feeds])  # its imports
    with allocating_less_than(1e6):  # the losses alone would take 1.6 MB, and Python's free lists keep up to 0.4
        wb.measure.perplexity(model, (feeds for _ in range(1000)))


@pytest.mark.parametrize(
    ("subject", "feeds", "words"),
    [
        (lambda: "model.onnx", [], "not a str"),
        (bigrams, {"input_ids": [[1, 2]]}, "iterable of feeds"),
        (bigrams, [], "nothing to predict"),
        (bigrams, ["a text"], "numbered 1. They must be a dict"),
        (bigrams, [feeds_of([[1, 2]]), {"input_ids": np.array([[1, 2]])}], "numbered 2. No feed for"),
        (bigrams, [feeds_of([[1, 2]], [[1]])], "does not cover"),
        (lambda: bigrams(SCORES[:, :5]), [feeds_of([[1, 7]])], "not a score for each word"),
        (lambda: bigrams(SCORES * np.nan), [feeds_of([[1, 7]])], "NaN"),
    ],
)
def test_perplexity_says_what_is_wrong(subject, feeds, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.measure.perplexity(subject(), feeds)


@pytest.mark.parametrize(
    ("shapes", "batch", "past", "tokens"),
    [
        (None, 1, 0, 32),
        ({"input_ids": (2, 5)}, 2, 0, 5),
        ({"attention_mask": (1, 7)}, 1, 0, 7),
        ({"input_ids": (1, 1), "attention_mask": (1, 7)}, 1, 6, 1),
        ({"input_ids": (3, 2), PAST: (3, 1, 9, 4)}, 3, 9, 2),
        ({"attention_mask": (1, 10), PAST: (1, 1, 9, 4)}, 1, 9, 1),
    ],
)
def test_made_up_feeds_agree_on_the_past(shapes, batch, past, tokens):
    feeds = wb.measure.example_feeds(bigrams(), shapes)
    assert (feeds["input_ids"].shape, feeds[PAST].shape) == ((batch, tokens), (batch, 1, past, 4))
    assert feeds["attention_mask"].tolist() == [[1] * (past + tokens)] * batch
    assert feeds["position_ids"].tolist() == [list(range(past, past + tokens))] * batch


def test_a_mask_that_is_too_short_is_refused():
    with pytest.raises(wb.WorkbenchError, match="must span the 0 past tokens and the 5 new ones, not 3"):
        wb.measure.example_feeds(bigrams(), {"input_ids": (1, 5), "attention_mask": (1, 3)})


@pytest.mark.posix
def test_texts_get_positions_and_an_empty_cache(cache):  # noqa: F811
    publish_encoder(cache, "n", {})
    (feeds,) = wb.zoo.texts(bigrams(), "a a", tokenizer=NAME)
    assert (feeds["position_ids"].tolist(), feeds[PAST].shape) == ([[0, 1, 2]], (1, 1, 0, 4))
    assert reference(bigrams(), feeds)["present.0.key"].shape == (1, 1, 3, 4)
    (merged := bigrams().to_onnx()).graph.input.append(parse("g (bool[1] use_cache_branch) => () {}").graph.input[0])
    assert wb.zoo.texts(wb.load(merged), "a", tokenizer=NAME)[0]["use_cache_branch"].tolist() == [False]
    with pytest.raises(wb.WorkbenchError, match="Cannot make an empty cache"):
        wb.zoo.texts(bigrams(size="size"), "a a", tokenizer=NAME)


def test_drift_of_large_logits_takes_less_memory_than_they_do():
    expected = np.ones(2**24, np.float32)
    (got := expected.copy())[-1] += 2**12
    with allocating_less_than(expected.nbytes):
        assert drift({"logits": got}, {"logits": expected}) == 1


def test_drift_leaves_the_cache_out():
    ones = np.ones(4)
    expected = {"logits": ones, "present.0.key": ones}
    assert drift({"logits": 1.5 * ones, "present.0.key": 9 * ones}, expected) == 0.5
    assert drift({"present.0.key": 9 * ones}, {"present.0.key": ones}) == 8


def test_decoding_counts_the_bytes_of_a_step_and_scores_each_function():
    names = {"ids": "input_ids", "mask": "attention_mask", "y": "logits"}
    names |= {f"{own}_{x[0]}": f"{new}.0.{x}" for own, new in CACHES for x in ("key", "value")}
    model = wb.load(renamed(decoder(), names))
    texts = [wb.measure.example_feeds(model, {"input_ids": (1, length)}) for length in (9, 14)]
    record = wb.measure.decoding({"ours": wb.compile(model)}, iter(texts), past=20, steps=6, seconds=0.01)
    (row,) = record.tables["decoders"]
    weights, held = 4 * 64 * (64 + 32 + 32 + 50), 4 * 2 * 2 * 24 * 16
    assert weights + held < row["bytes"] < 1.2 * (weights + held)
    assert row["perplexity"] == pytest.approx(wb.measure.perplexity(model, texts), 1e-4)
    assert 0 < row["q1"] <= row["median"] <= row["q3"] < row["limit"]
    assert "tokens 20 to 26" in str(record)
    assert "ours decodes" in wb.plots.decoding(record).get_suptitle()

    for functions, words in [
        ({"model": model}, "compiled functions"),
        ({"one": wb.compile(model), "two": wb.compile(model, threads=2)}, "the same number of threads"),
        ({"long": wb.compile(model)}, "index 400"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.measure.decoding(functions, texts, past=398)


def renamed(proto, names):
    for value in (*proto.graph.input, *proto.graph.output):
        value.name = names[value.name]
    for own in (each for node in proto.graph.node for each in (node.input, node.output)):
        own[:] = [names.get(name, name) for name in own]
    return proto
