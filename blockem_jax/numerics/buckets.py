"""The few sizes to which rows, components and restarts are padded, so that calls share programs.

Padding is coarse where a round costs next to nothing, and fine where it does not. Work is counted
as rows times the numbers in the model, times the fits that the call runs.
"""

_FEWEST_ROWS = 256
_FEWEST_COMPONENTS = 8
_MOST_SMALL_ROWS = 2**14
_MOST_SMALL_WORK = 2**21
_MOST_MIDDLING_WORK = 2**24
_MIDDLING_STEPS, _FINE_STEPS = 4, 32


def rounded_up(count: int, steps: int = 1) -> int:
    """The next of the sizes that divide each doubling into `steps`, a power of 2."""
    step = max(1, (1 << (count - 1).bit_length()) // (2 * steps))
    return step * -(-count // step)


def edge(n_rows: int) -> int:
    """A limit near `n_rows` that rows exceed just if their padded number does."""
    return rounded_up(n_rows, 1 if n_rows <= _MOST_SMALL_ROWS else _MIDDLING_STEPS)


def is_small(n_rows: int, numbers: int) -> bool:
    return n_rows <= _MOST_SMALL_ROWS and _coarse(n_rows) * numbers <= _MOST_SMALL_WORK


def is_large(n_rows: int, numbers: int) -> bool:
    return rounded_up(n_rows, _MIDDLING_STEPS) * numbers > _MOST_MIDDLING_WORK


def _coarse(n_rows: int) -> int:
    return max(_FEWEST_ROWS, rounded_up(n_rows))


def for_rows(n_rows: int, numbers: int) -> int:
    if is_small(n_rows, numbers):
        return _coarse(n_rows)
    return rounded_up(n_rows, _FINE_STEPS if is_large(n_rows, numbers) else _MIDDLING_STEPS)


def for_components(size: int, n_rows: int, numbers_each: int) -> int:
    widths = (rounded_up(max(size, _FEWEST_COMPONENTS), 2), rounded_up(size, 2))
    return next((width for width in widths if is_small(n_rows, width * numbers_each)), size)


def for_lanes(n_lanes: int, n_rows: int, numbers: int) -> int:
    if is_large(n_rows, n_lanes * numbers):
        return n_lanes
    return rounded_up(n_lanes, 1 if is_small(n_rows, n_lanes * numbers) else _MIDDLING_STEPS)
