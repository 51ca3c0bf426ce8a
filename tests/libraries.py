"""Building and calling what `fn.export` writes."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from workbench.backends._memory import allocate

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler, as cc")
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def built(folder, cc="cc", name="model"):
    """The example program."""
    subprocess.run([cc, "-O2", *STRICT, "main.c", f"{name}.o", "-lm", "-o", name], cwd=folder, check=True)
    return folder / name


def through_files(program, feeds, like, before=()):
    """What the example writes for these inputs. `like` has arrays of the outputs' types and shapes."""
    files = [program.with_name(f"{at}.raw") for at in range(len(feeds) + len(like))]
    for array, file in zip(feeds.values(), files, strict=False):
        array.tofile(file)
    subprocess.run([*before, program, program.with_suffix(".weights"), *files], check=True, stdout=subprocess.PIPE)
    pairs = zip(like.items(), files[len(feeds) :], strict=True)
    return {name: np.fromfile(file, array.dtype).reshape(array.shape) for (name, array), file in pairs}


class Library:
    """In this process. Each call gives the name of its status, as the header has it."""

    def __init__(self, folder):
        subprocess.run(["cc", "-shared", "model.o", "-lm", "-o", "model.so"], cwd=folder, check=True)
        self.functions, lines = ctypes.CDLL(str(folder / "model.so")), (folder / "model.h").read_text().splitlines()
        self.statuses = {
            int(number): name.strip().removeprefix("MODEL_")
            for name, _, number in (line.rstrip(",").partition(" = ") for line in lines if " = " in line)
        }
        (size,) = (int(line.split()[-1]) for line in lines if line.startswith("#define MODEL_WORKSPACE_BYTES"))
        self.workspace, self._kept = np.full(size, 255, np.uint8), []
        self.weights = weights_in(folder)

    def init(self, weights, workspace=None):
        workspace = self.workspace if workspace is None else workspace
        self._kept.append(weights)
        sizes = [ctypes.c_size_t(0 if each is None else len(each)) for each in (workspace, weights)]
        return self.statuses[self.functions.model_init(address(workspace), sizes[0], address(weights), sizes[1])]

    def run(self, *arrays, workspace=None):
        workspace = self.workspace if workspace is None else workspace
        return self.statuses[self.functions.model_run(*map(address, (workspace, *arrays)))]

    def help(self, thread):
        return self.statuses[self.functions.model_help(address(self.workspace), thread)]


def weights_in(folder):
    content = np.fromfile(folder / "model.weights", np.uint8)
    (block := allocate(len(content)))[:] = content
    return block


def address(array):
    return ctypes.c_void_p(None if array is None else array.ctypes.data)
