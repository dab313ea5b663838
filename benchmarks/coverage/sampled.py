"""Learners that train on a sample, as they do on long tables, at a hundredth of the size.

One row in 5 is what a table of ten million rows gets, and one in 25 what fifty million get.
"""

from functools import partial
from unittest.mock import patch

from benchmarks.coverage import data
from benchmarks.coverage.cells import Cell, Trial
from evenhand._analyses.adjusted import partitioning


def replicate(name: str, n: int, seed: int) -> list[Trial]:
    with patch.multiple(partitioning, TRAINING_ROWS=4_000, _MAX_TRAINING_ROWS=20_000):
        return data.replicate(name, n, seed)


CELLS = [
    *(
        Cell(name, 100_000, partial(replicate, name))
        for name in ("proxy", "paper_1", "law_redrawn")
    ),
    Cell("law_redrawn", 500_000, partial(replicate, "law_redrawn")),
]
