"""How the speed tables write their figures."""

from typing import TypeAlias

Row: TypeAlias = dict[str, str]
"""Each cell of a table's row, by the name of its column."""

Tables: TypeAlias = dict[str, list[Row]]
"""Rows, by the name of their table."""

PEER = "torch-uncertainty"


def ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def mib(size: float) -> str:
    return f"{size / 2**20:,.1f}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.2f}x"


def peer_ratios(medians: dict[str, float]) -> Row:
    """How many times as long the peer takes as each way to call the library."""
    calls = ("predict", "under jit")
    return {f"{PEER} / {call}": times(medians[PEER] / medians[call]) for call in calls}
