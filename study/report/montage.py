"""Where a channel lies on a map of the scalp, from its name in the 10-5 system.

The head is seen from above with the nose up. The unit is a tenth of the way from nasion to inion:
Cz is at the origin, the ring through Fpz, T7 and Oz has radius 4, and the nasion lies at 5.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection

Place = tuple[float, float]  # to the right, and to the front
RING = 4
HEAD = 5
STEP = math.radians(18)  # along the ring, from one row to the next
FEWEST_PLACED = 4
SHARE_PLACED = 0.8  # below it, names such as C1 and F2 are only numbers in some other montage

# From the nasion back, half a unit apart. A row's second name is that of its ends.
ROWS = "N NFP FP AFP AF AFF F FFC/FFT FC/FT FCC/FTT C/T CCP/TTP CP/TP CPP/TPP P PPO PO POO O OI I"
FRONT = {name: HEAD - i / 2 for i, row in enumerate(ROWS.split()) for name in row.split("/")}
SAME_AS = {"T1": "FT9", "T2": "FT10", "T3": "T7", "T4": "T8", "T5": "P7", "T6": "P8"}
OFF_THE_GRID = {"M1": (-5.2, -2.6), "M2": (5.2, -2.6), "CB1": (-2.3, -4.6), "CB2": (2.3, -4.6)}


def _polar(radius: float, from_nose: float) -> Place:
    return radius * math.sin(from_nose), radius * math.cos(from_nose)


def _on_the_right(front: float, column: float) -> Place:
    """`column` counts units from the midline: 1 for F2, 2 for F4, and 4 for F8 on the ring."""
    if abs(front) >= RING:  # these rows run along the ring, or outside it
        right, ahead = _polar(abs(front), column * STEP)
        return right, math.copysign(ahead, front)
    from_nose = (HEAD - front) * STEP
    if column >= RING:
        return _polar(column, from_nose)
    end_right, end_front = _polar(RING, from_nose)
    along = column / RING
    return end_right * along, front + (end_front - front) * along**2


def place(channel: str) -> Place | None:
    name = SAME_AS.get(channel.upper(), channel.upper())
    if name in OFF_THE_GRID:
        return OFF_THE_GRID[name]
    match = re.fullmatch(r"([A-Z]+)(?:Z|([1-9]|10)(H?))", name)
    if not match or match[1] not in FRONT:
        return None
    row, digits, half = match.groups()
    number = int(digits or 0)
    column = math.ceil(number / 2) - (0.5 if half else 0)
    if row == "C" and column >= RING:  # those sites are named T, so this is a numbered channel
        return None
    right, front = _on_the_right(FRONT[row], column)
    return (-right if number % 2 else right), front


def places(channels: Collection[str]) -> dict[str, Place]:
    """The channels that have a place. It is empty if they are too few to make a map."""
    found = {channel: place(channel) for channel in channels}
    placed = {channel: at for channel, at in found.items() if at is not None}
    is_enough = len(placed) >= max(FEWEST_PLACED, SHARE_PLACED * len(channels))
    return placed if is_enough else {}
