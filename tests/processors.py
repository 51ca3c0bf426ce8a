"""The instruction sets to test. Asked for one that it lacks, a host runs a narrower one, which would prove nothing."""

import pytest

import workbench as wb

NOT_RUN = "not run: this processor lacks"  # the one skip that CI allows, since no install can mend it
ALL = ("avx512", "avx2", "baseline") if wb.kernels.target().is_x86 else ("dotprod", "baseline")
AT_HAND = [isa for isa in ALL if wb.kernels.target(isa).isa == isa]


def needing(isa, *values):
    """A case for `parametrize`, by default of the name alone."""
    return pytest.param(*values or [isa], marks=pytest.mark.skipif(isa not in AT_HAND, reason=f"{NOT_RUN} {isa}"))


ISAS = [needing(isa) for isa in ALL]
