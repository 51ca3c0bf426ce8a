"""Rounding whole numbers up, exactly at any size."""


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def even_piece(count: int, most: int) -> int:
    """The size of the fewest equal pieces, of at most this size, that cover the count."""
    return ceil_div(count, ceil_div(count, most))
