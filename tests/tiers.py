"""How many random cases a test tries."""

from hypothesis import HealthCheck, settings

FULL = settings(max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)


def portion(count):
    """All of them, or a tenth under the profile that `start.py quick` asks for."""
    return count * settings().max_examples // FULL.max_examples
