"""Staying usable in a forked child, where every thread but the one that forked has vanished, whatever it held."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Lock = TypeVar("Lock")

_freed: weakref.WeakSet[Any] = weakref.WeakSet()
_awaited: list[Any] = []
_entering, _inside = threading.Lock(), set[Any]()  # of `no_fork`
_forking = threading.local()


def new_lock() -> threading.Lock:
    """One that is free in a forked child. What it guards must be fit for use wherever its holder stops."""
    return freed_in_child(threading.Lock())


def freed_in_child(lock: Lock) -> Lock:
    _freed.add(lock)
    return lock


def delays_forks(lock: Any, innermost: bool = False) -> None:
    """For a lock over what its holder may leave unfit for use, such as a native library's state. A fork waits for it.

    The holder of one may take no other, but for one that is `innermost`.
    """
    _awaited.insert(len(_awaited) if innermost else 0, lock)


@contextlib.contextmanager
def no_fork() -> Iterator[None]:
    """A fork waits for this block, which several threads may be in at once. It must not be nested."""
    with contextlib.ExitStack() as stack:
        with _entering:
            stack.enter_context(own := threading.Lock())
            stack.callback(_inside.discard, own)
            _inside.add(own)
        yield


def in_child(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def _take_locks() -> None:
    _forking.taken = contextlib.ExitStack()
    _forking.taken.enter_context(_entering)
    for lock in (*_inside.copy(), *_awaited):
        _forking.taken.enter_context(lock)


def _return_locks() -> None:
    _forking.taken.close()


def _free_locks() -> None:
    _return_locks()
    for lock in (*_freed, *_borrowed_locks()):
        lock._at_fork_reinit()  # as the standard library does with its own


def _borrowed_locks() -> list[Any]:
    """Those that others take for us: tqdm for every bar, and Python 3.11 for each cached property of a class."""
    locks = [getattr(getattr(sys.modules.get("tqdm.std"), "TqdmDefaultWriteLock", None), "th_lock", None)]
    if sys.version_info < (3, 12):
        modules = [module for name, module in sys.modules.items() if name.startswith("workbench.") and module]
        classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
        members = [member for each in classes for member in vars(each).values()]
        locks += [getattr(each, "lock", None) for each in members if type(each) is functools.cached_property]
    return [lock for lock in locks if lock is not None]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_locks, after_in_parent=_return_locks, after_in_child=_free_locks)
