"""How figures are written, in tables and in the chart."""

import math
from collections.abc import Iterable, Sequence


def number(value: float) -> str:
    """Three significant digits, with no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{decimals}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int) -> str:
    """A Markdown table, with figures after the first `text_columns`."""
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    padded = ([*row, *[""] * (len(header) - len(row))] for row in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)
