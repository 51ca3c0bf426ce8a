"""The first cell of a notebook under test: every cell still runs, but on less, and is timed only for a moment.

`python start.py notebooks` runs them as they are.
"""

import workbench as wb
from workbench import _timing
from workbench.measure import _benchmark, _density, _frontier, _schedules

_timing._FEWEST_ROUNDS = 1
for module in (_benchmark, _density, _frontier, _schedules):
    module.check_positive = lambda *_: 0.01  # which gives the seconds


def shrink(module, name, smaller):
    """`smaller` takes a call's arguments, and gives the ones to use."""
    call = getattr(module, name)

    def shrunk(*given, **options):
        given, options = smaller(given, options)
        return call(*given, **options)

    setattr(module, name, shrunk)


def two_layers(given, options):
    is_slow = "calibration" in options and given[0]._label == "fashion-mobilenetv2"
    return given, options | ({"layers": ["block2.expand", "block2.project"]} if is_slow else {})


def one_peer(given, options):
    return given, options | ({"peers": ["onnxruntime"], "pipelines": ["lazy"]} if "peers" in options else {})


shrink(wb, "prune", two_layers)
shrink(wb, "accelerate", lambda given, options: (given, options | {"minutes": 0.1}))
shrink(wb.measure, "compare_pipelines", one_peer)
shrink(wb.measure, "compare_compiling", lambda given, options: (given, options | {"ways": ["late"]}))
shrink(wb.measure, "sweep_grid", lambda given, options: ((given[0], {k: x[-1:] for k, x in given[1].items()}), options))
shrink(wb.zoo, "gpt2", lambda *_: ((1, 128), {"vocabulary": 500}))
shrink(wb.zoo, "mistral", lambda given, options: ((given[0] if given else 1, 128), {"heads": 8, "vocabulary": 500}))
