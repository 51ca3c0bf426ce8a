"""Printing what was measured beside its target."""


def spread(quartiles):
    return "{1:.2f}x ({0:.2f}-{2:.2f})".format(*quartiles)


def print_targets(rows):
    """Each row is what was measured, the figure, the target, and whether it is met. Gives the number missed."""
    print("| What | Measured | Target |\n|---|---|---|")
    missed = 0
    for what, figure, target, met in rows:
        print(f"| {what} | {figure} | {target}{'' if met else ' MISSED'} |", flush=True)
        missed += not met
    return missed
