"""How many random cases a test tries."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

FULL = settings(max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)


def portion(count):
    """All of them, or a tenth under the profile that `start.py quick` asks for."""
    return count * settings().max_examples // FULL.max_examples


def share_accepted(attempt, count, fewest=40):
    """For a property that holds of whatever is refused, and so would hold if everything were.

    `attempt(draw)` makes a case, checks it, and says whether it was accepted. A share of a few would be mere chance,
    so even the quick tier tries the `fewest`.
    """
    accepted = []

    @given(st.data())
    @settings(max_examples=max(portion(count), fewest))
    def run(data):
        accepted.append(attempt(data.draw))

    run()
    return sum(accepted) / len(accepted)
