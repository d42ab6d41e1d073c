"""Lay conversations of unequal lengths out in micro-batches: packed end to end in one line, or in padded lines.

Padding is wasted work, but so is a further pass through the model. On a CPU a pass costs little, so rows of unlike
lengths go apart. On a card it means thousands of kernels to launch and, in 4 bits, every weight to unpack again.
"""

import math
from collections.abc import Sequence

import numpy as np

from tokenizing.rows import Row, Rows

MASKED_WIDTH = 1024  # the widest line that conversations share under a mask, whose cost is the square of this
ACCEPTED_PADDING = 0.05  # of the tokens that are computed
PASS_TOKENS = 256  # on a card, a further pass must spare this much padding
ROWS_A_PASS = 4  # and beyond two passes, there is at most one for this many rows
CHUNK = 256  # a recurrent layer pads each line to whole chunks of up to this many tokens
Line = list[int]  # the numbers of its rows


def packed(rows: Rows, numbers: Sequence[int], size: int, tokens: int) -> list[Line]:
    """Make one line for each micro-batch, of at most `tokens` tokens or, if that is 0, of `size` rows."""
    if not tokens:
        return [list(numbers[at : at + size]) for at in range(0, len(numbers), size)]
    return [[numbers[place] for place in line] for line in first_fit(rows.lengths[numbers].tolist(), tokens)]


def padded(rows: Rows, numbers: Sequence[int], size: int, tokens: int, on_card: bool, width: int) -> list[list[Line]]:
    """Make padded lines, for a model that cannot take one long line. With a `width`, short rows may share a line."""
    found = micro_batches(rows.lengths[numbers].tolist(), size, tokens, on_card, min(width, MASKED_WIDTH))
    return [[[numbers[place] for place in line] for line in lines] for lines in found]


def positions_and_bounds(lines: Sequence[Sequence[Row]], width: int) -> tuple[np.ndarray, tuple[int, ...]]:
    """Number each conversation's tokens from 0, and say where each one ends. A line's padding counts as one more."""
    positions, bounds = np.tile(np.arange(width, dtype=np.int64), (max(1, len(lines)), 1)), {0}
    for i, line in enumerate(lines):
        end = 0
        for _, is_target in line:
            end += len(is_target)
            positions[i, end:] = np.arange(width - end)
            bounds |= {i * width + end, (i + 1) * width}
    return positions, tuple(sorted(bounds))


def first_fit(lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Make groups of at most `tokens` tokens. Each row, longest first, joins the first group that has room for it."""
    groups: list[list[int]] = []
    room: list[int] = []
    for number, length in enumerate(lengths):
        place = next((i for i, left in enumerate(room) if left >= length), len(room))
        if place == len(room):
            groups.append([])
            room.append(tokens)
        groups[place].append(number)
        room[place] -= length
    return groups


def micro_batches(
    lengths: Sequence[int], rows: int, tokens: int, on_card: bool, line_width: int = 0
) -> list[list[Line]]:
    """Choose the padded lines of each micro-batch, for rows whose `lengths` are sorted with the longest first.

    The memory plan allows `rows` rows at once or, if `tokens` is given, that many tokens with their padding.
    With a `line_width`, rows may share lines of up to that width.
    """
    if not tokens and len(lengths) > rows:
        return [
            [[first + row for row in line] for line in lines]
            for first in range(0, len(lengths), rows)
            for lines in micro_batches(lengths[first : first + rows], rows, 0, on_card, line_width)
        ]
    if not lengths:
        return []
    room = tokens or len(lengths) * lengths[0]
    lines = first_fit(lengths, min(line_width, room))
    lines.sort(key=lambda line: -sum(lengths[row] for row in line))
    widths = [sum(lengths[row] for row in line) for line in lines]

    groups: list[range] = []
    while (first := groups[-1].stop if groups else 0) < len(lines):
        # The plan has measured the longest row, so the chunks' padding is already counted at that width.
        in_chunks = min(math.ceil(widths[first] / CHUNK) * CHUNK, tokens // rows)
        groups.append(range(first, min(len(lines), first + max(1, room // max(widths[first], in_chunks)))))
    most = max(2, len(lengths) // ROWS_A_PASS) if on_card else len(lines)
    groups = _with_less_padding(groups, widths, most, PASS_TOKENS if on_card else 0)
    return [[lines[number] for number in group] for group in groups]


def _with_less_padding(groups: list[range], widths: list[int], most: int, least_gain: int) -> list[range]:
    """Cut a group of lines in two where that spares the most padding, for as long as it pays."""
    padding = sum(len(group) * widths[group.start] for group in groups) - sum(widths)
    while len(groups) < most and padding > ACCEPTED_PADDING * sum(widths):
        gain, number, cut = max(
            ((group.stop - cut) * (widths[group.start] - widths[cut]), number, cut)
            for number, group in enumerate(groups)
            for cut in group
        )
        if gain <= least_gain:
            break
        halves = range(groups[number].start, cut), range(cut, groups[number].stop)
        groups, padding = [*groups[:number], *halves, *groups[number + 1 :]], padding - gain
    return groups
