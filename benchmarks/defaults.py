"""Whether the defaults of `prune` and `quantize` are as good as their other options, on real models."""

from pydoc_data.topics import topics

import workbench as wb
from benchmarks._table import print_targets
from workbench.measure import perplexity
from workbench.measure._quality import accuracy

RESNET = "microsoft/resnet-50"
LANGUAGE_MODELS = ("hf://HuggingFaceTB/SmolLM2-135M-Instruct", "hf://distilbert/distilgpt2")
PASSAGES, WORDS = 6, 100
SCOPES = {"default": {}, **{scope: {"scope": scope} for scope in ("size", "layer", "global")}}
WIDTHS = {
    "int8": {"default": {}, "the head too": {"layers": "all"}},
    "int4": {
        "default": {},
        "the head too": {"layers": "all"},
        "channels and int8 activations": {"scales": "channel", "activations": "int8"},
    },
}


def classifiers(mobilenet):
    def photographs(**options):
        return wb.zoo.pictures(mobilenet.with_name("labels.csv"), split="evaluation", **options)

    fashion = wb.zoo.dataset("fashion-mnist")
    for source, data, share in [
        ("fashion-mobilenetv2", fashion, 0.6),
        ("fashion-vit", fashion, 0.6),
        (mobilenet, photographs(size=224, resize=256, mean=0.5, std=0.5), 0.25),
        (RESNET, photographs(**wb.zoo.preprocessing(RESNET)), 0.5),
    ]:
        model = wb.optimize(wb.load(source)).model
        models = {name: wb.prune(model, share, **options).model for name, options in SCOPES.items()} | {"dense": model}
        right = {name: accuracy(wb.compile(each, threads=2), data)["accuracy"] for name, each in models.items()}
        met = right["default"] >= max(map(right.get, SCOPES)) - 0.03
        figure = "; ".join(f"{name} {each:.1%}" for name, each in right.items())
        yield f"Accuracy, {getattr(source, 'name', source)}, {share:.0%} zeros", figure, "within 3 points", met


def language_models():
    words = topics["execmodel"].split()
    for name in LANGUAGE_MODELS:
        model = wb.load(name)
        texts = list(wb.zoo.texts(model, [" ".join(words[at * WORDS :][:WORDS]) for at in range(PASSAGES)]))
        yield f"Perplexity, {name}", f"{perplexity(model, texts):.1f}", "-", True
        groups = [("30% zeros", wb.prune, {"sparsity": 0.3}, SCOPES)]
        groups += [(width, wb.quantize, {"weights": width}, ways) for width, ways in WIDTHS.items()]
        for what, call, given, ways in groups:
            found = {way: perplexity(call(model, **given, **options).model, texts) for way, options in ways.items()}
            figure = "; ".join(f"{way} {each:.1f}" for way, each in found.items())
            yield what, figure, "within 10%", found["default"] <= 1.1 * min(found.values())


def main(mobilenet):
    return print_targets(row for rows in (classifiers(mobilenet), language_models()) for row in rows)
