"""Compiled functions: their files, the cache of their kernels, and the devices that they run on."""

from workbench.backends._cache import kernel_cache
from workbench.runtime._cache import Cache
from workbench.runtime._compile import load
from workbench.runtime._function import Function
from workbench.runtime.devices._device import Device
from workbench.runtime.devices._provisioner import Provisioner

__all__ = ["Cache", "Device", "Function", "Provisioner", "kernel_cache", "load"]
