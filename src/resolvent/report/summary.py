"""The statement of accuracy that the command line, the demo and the HTML report have in common."""

import math

from resolvent.fixedpoint.result import Result


def describe_guarantee(result: Result) -> str:
    """Return the guarantee, followed by the relative duality gap if there is one."""
    if result.gap is None or not math.isfinite(result.gap):
        return str(result.guarantee)
    return f"{result.guarantee}, relative duality gap {result.gap:.2g}"
