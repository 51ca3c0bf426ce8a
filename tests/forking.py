"""Doing something in a forked child, which may be killed or may hang."""

import multiprocessing
import warnings


def in_a_child(action):
    """Its exit code, which is None if it hung."""
    child = multiprocessing.get_context("fork").Process(target=action)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # that there are threads
        child.start()
    child.join(30)
    code = child.exitcode
    child.kill()
    return code
