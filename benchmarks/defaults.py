"""Whether the defaults of `prune` and `quantize` are as good as their other options, on real models."""

from pydoc_data.topics import topics

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import target
from workbench.measure import perplexity
from workbench.measure._quality import accuracy

RESNET = "microsoft/resnet-50"
LANGUAGE_MODELS = {
    "SmolLM2-135M": "hf://HuggingFaceTB/SmolLM2-135M-Instruct",
    "DistilGPT2": "hf://distilbert/distilgpt2",
}
PASSAGES, WORDS = 6, 100
SCOPES = {"Default": {}, **{f'`scope="{scope}"`': {"scope": scope} for scope in ("size", "layer", "global")}}
EVERY_LAYER = {"Default": {}, '`layers="all"`': {"layers": "all"}}
BY_CHANNEL = {'`scales="channel", activations="int8"`': {"scales": "channel", "activations": "int8"}}
WIDTHS = {"int8": EVERY_LAYER, "int4": EVERY_LAYER | BY_CHANNEL}


def classifiers(results, mobilenet):
    def photographs(**options):
        return wb.zoo.pictures(mobilenet.with_name("labels.csv"), split="evaluation", **options)

    fashion = wb.zoo.dataset("fashion-mnist")
    for label, source, data, share in [
        ("Bundled MobileNetV2", "fashion-mobilenetv2", fashion, 0.6),
        ("Bundled ViT", "fashion-vit", fashion, 0.6),
        ("ImageNet MobileNetV2", mobilenet, photographs(size=224, resize=256, mean=0.5, std=0.5), 0.25),
        ("ResNet-50", RESNET, photographs(**wb.zoo.preprocessing(RESNET)), 0.5),
    ]:
        model = wb.optimize(wb.load(source)).model
        models = {"Dense": model} | {name: wb.prune(model, share, **options).model for name, options in SCOPES.items()}
        right = {name: accuracy(wb.compile(each, threads=2), data)["accuracy"] for name, each in models.items()}
        row = {"Model": label, "Images": f"{len(data):,}", "Sparsity": f"{share:.0%}"}
        row |= {name: f"{each:.1%}" for name, each in right.items()}
        row["Target"] = target("Within 3 points", right["Default"] >= max(map(right.get, SCOPES)) - 0.03)
        results.add("Top-1 accuracy after pruning by magnitude", row)


def language_models(results):
    words = topics["execmodel"].split()
    for label, name in LANGUAGE_MODELS.items():
        model = wb.load(name)
        texts = list(wb.zoo.texts(model, [" ".join(words[at * WORDS :][:WORDS]) for at in range(PASSAGES)]))
        original = f"{perplexity(model, texts):.1f}"
        groups = [("pruning by magnitude", {"Sparsity": "30%"}, wb.prune, {"sparsity": 0.3}, SCOPES)]
        groups += [("quantising", {"Weights": x}, wb.quantize, {"weights": x}, ways) for x, ways in WIDTHS.items()]
        for what, case, call, given, ways in groups:
            found = {way: perplexity(call(model, **given, **options).model, texts) for way, options in ways.items()}
            row = {"Model": label, **case, "Original": original}
            headings = SCOPES if ways is SCOPES else WIDTHS["int4"]
            row |= {way: f"{found[way]:.1f}" if way in found else "-" for way in headings}
            row["Target"] = target("Within 10%", found["Default"] <= 1.1 * min(found.values()))
            results.add(f"Perplexity after {what}", row)


def main(mobilenet):
    classifiers(results := Results("defaults"), mobilenet)
    language_models(results)
    yield results
