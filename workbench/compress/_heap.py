"""Giving freed memory back to the system."""

import ctypes
import platform


def trim_heap() -> None:
    """glibc keeps the room of small arrays that lie below a live one, and maps large arrays in addition to it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
