"""Rounding whole numbers up, exactly at any size."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
