"""Controls for notebooks. Each shows the result of one call, and keeps it in `.result`."""

from workbench.widgets._opening import layout_steps, pass_switches, permutations, pruning_slider

__all__ = ["layout_steps", "pass_switches", "permutations", "pruning_slider"]
