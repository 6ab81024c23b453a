"""Bound the magnitude of losses, so that their sums and differences cannot overflow.

A trial may report the largest float as a penalty. Reported values are never bounded.
"""

import math

MAX_EXACT_LOSS = 1e300
_EXCESS_SLOPE = 1e-8  # Maps the largest float to 2.8e300.


def clamp_magnitude(value: float) -> float:
    """Return `value`, with any finite excess over ±`MAX_EXACT_LOSS` scaled down.

    The clamp is soft, so that values beyond the limit keep their order.
    """
    excess = abs(value) - MAX_EXACT_LOSS
    if excess > 0:
        return math.copysign(MAX_EXACT_LOSS + _EXCESS_SLOPE * excess, value)
    return value
