"""The script that a measured process runs: one tool optimises or compiles one file.

It is started by its path, and each tool imports only what it needs, so that a peer does not pay for the workbench.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

Job = dict[str, Any]
Mark = Callable[..., None]  # notes that a step has ended


def _workbench(job: Job, mark: Mark) -> None:
    from workbench._load import load
    from workbench.constants._pool import Pool
    from workbench.graph._model import Model
    from workbench.graph._shapes import no_new_annotations
    from workbench.graph.io._save import save
    from workbench.passes._driver import run_passes
    from workbench.passes._pipeline import choose_passes

    gc.freeze()  # as `workbench optimize` does
    mark("imports")
    model = load(job["source"])
    mark("load")
    copy, passes = model.to_ir(), choose_passes(job.get("passes"), None, job["stickify"], options=job.get("options"))
    with no_new_annotations(copy):
        run_passes(copy, passes, Pool(job["tool"]), watch=lambda step, pool: mark(step, pool_bytes=pool.live_bytes))
    save(Model(copy, ""), job["output"], side_file=True)
    mark("save")


def _onnxruntime(job: Job, mark: Mark) -> None:
    import onnxruntime as ort

    mark("imports")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC  # the level that stays standard
    options.intra_op_num_threads, options.optimized_model_filepath = job["threads"], job["output"]
    options.add_session_config_entry("session.disable_prepacking", "1")  # that only serves running the model
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", job["side_file"])
    ort.InferenceSession(job["source"], options, providers=["CPUExecutionProvider"])
    mark("optimise and save")


def _onnxsim(job: Job, mark: Mark) -> None:
    import onnxsim

    mark("imports")
    onnxsim.simplify(job["source"], output_path=job["output"])
    mark("optimise and save")


def _onnxslim(job: Job, mark: Mark) -> None:
    import onnxslim

    mark("imports")
    onnxslim.slim(job["source"], job["output"], save_as_external_data=True)
    mark("optimise and save")


def _onnxscript(job: Job, mark: Mark) -> None:
    import onnx_ir as ir
    from onnxscript import optimizer

    mark("imports")
    model = ir.load(job["source"])
    mark("load")
    optimizer.optimize(model, input_size_limit=2**62, output_size_limit=2**62)  # by default it folds no weight
    mark("optimise")
    ir.save(model, job["output"], external_data=job["side_file"])
    mark("save")


PEERS = {"onnxruntime": _onnxruntime, "onnxsim": _onnxsim, "onnxslim": _onnxslim, "onnxscript": _onnxscript}


def _compile_early(job: Job, mark: Mark) -> Any:
    from workbench._load import load
    from workbench.passes._pipeline import available, optimize
    from workbench.runtime._compile import compile

    def folded() -> Any:
        return optimize(load(job["source"]), passes=[*available(), "scrub"], constants="eager").model

    mark("imports")
    model = folded()
    mark("read and fold")
    function = compile(model, job["shapes"], threads=job["threads"])
    mark("compile")
    del model
    gc.collect()
    function = compile(folded(), job["shapes"], threads=job["threads"])
    mark("new weights")
    return function.run


def _compile_late(job: Job, mark: Mark) -> Any:
    from workbench._load import load
    from workbench.runtime._compile import compile_without_constants

    mark("imports")
    model = load(job["source"])
    function = compile_without_constants(model, job["shapes"], threads=job["threads"])
    mark("compile")
    function.collect_constants(model)
    mark("collect")
    function.collect_constants(load(job["source"]))
    mark("new weights")
    return function.run


def _open_session(job: Job, mark: Mark) -> Any:
    import onnxruntime as ort

    mark("imports")
    options = ort.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    for step in ("compile", "new weights"):
        session = ort.InferenceSession(job["source"], options, providers=["CPUExecutionProvider"])
        mark(step)
    return lambda feeds: dict(enumerate(session.run(None, feeds)))


def _compile(job: Job, mark: Mark) -> None:
    """Every way keeps its old function until the new one is ready. Its outputs are saved, to be compared."""
    import numpy as np

    os.environ["WORKBENCH_CACHE"], os.environ["WORKBENCH_CACHE_MB"] = job["cache"], ""
    way = {"early": _compile_early, "onnxruntime": _open_session}.get(job["tool"], _compile_late)
    run = way(job, mark)
    with np.load(job["feeds"]) as arrays:
        outputs = run(dict(zip(job["shapes"], arrays.values(), strict=True))).values()
    np.savez(job["output"], *(each for each in outputs if isinstance(each, np.ndarray) and each.dtype.kind in "fiub"))


def _run(job: Job, mark: Mark) -> None:
    """Load a model, get it ready, and run it once."""
    import numpy as np

    with np.load(job["feeds"]) as arrays:
        names, *values = arrays.values()
    feeds = dict(zip(names.tolist(), values, strict=True))
    if job["tool"] == "onnxruntime":
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = job["threads"]
        ort.InferenceSession(job["source"], options, providers=["CPUExecutionProvider"]).run(None, feeds)
    else:
        from workbench._load import load
        from workbench.backends._schedule import Schedule
        from workbench.runtime._compile import compile

        settings = {"backend": job["backend"], "threads": job["threads"], **job["compiling"]}
        function = compile(load(job["source"]), job["shapes"], **settings)
        if job["schedules"]:
            function = function.with_schedules({name: Schedule(**own) for name, own in job["schedules"].items()})
        function.run(feeds)
    mark("run")


def high_water_mark(pid: int) -> int:
    """The most that a process has had resident, so that no peak is missed between samples. It is 0 once the process
    has ended, and on macOS for any but this one."""
    if sys.platform == "win32":
        import psutil

        with contextlib.suppress(psutil.Error):
            return psutil.Process(pid).memory_info().peak_wset
    elif sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (pid == os.getpid())  # in bytes there
    else:  # Linux's `ru_maxrss` would start from the parent's
        with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as status:
            if match := re.search(r"VmHWM:\s*(\d+) kB", status.read()):
                return 1024 * int(match[1])
    return 0


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the other end is closed, even by a kernel that was killed
    os._exit(1)


def _main(job: Job) -> None:
    if job.get("backend") != "cuda":  # some peers import PyTorch if it is there, and never use it
        sys.modules["torch"] = None  # type: ignore[assignment]
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with open(job["marks"], "w", buffering=1) as file:

        def mark(step: str, **notes: int) -> None:
            notes["peak_bytes"] = high_water_mark(os.getpid())
            file.write(json.dumps({"step": step, "at": time.monotonic(), **notes}) + "\n")

        {"compile": _compile, "run": _run}.get(job["task"], PEERS.get(job["tool"], _workbench))(job, mark)


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
