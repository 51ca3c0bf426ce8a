import platform
import subprocess
import sys

import pytest

FREEING = """
import numpy as np, psutil
from workbench.compress._heap import trim_heap

kept = [np.ones(2**16, np.uint8) for _ in range(2048)][::128]
before = psutil.Process().memory_info().rss
trim_heap()
print(before - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's heap is trimmed")
def test_the_room_between_live_arrays_goes_back():
    assert int(subprocess.check_output([sys.executable, "-c", FREEING])) > 2**26
