"""Schedules, targets, and kernels of your own."""

from workbench.backends._schedule import Schedule
from workbench.backends.cpu._own import define
from workbench.backends.cpu._target import Target
from workbench.backends.cpu._target import host_target as target

__all__ = ["Schedule", "Target", "define", "target"]
