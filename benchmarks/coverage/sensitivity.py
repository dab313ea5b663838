"""Coverage of the sensitivity indices, with a model and from a table, and the diagnosis."""

from dataclasses import replace
from functools import partial

import polars as pl

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial, match_truth
from benchmarks.coverage.checks import (
    Check,
    metric,
    select_worst,
)
from evenhand._results.document import Row
from evenhand.simulate.sensitivity import CASES

_CAUSAL = ("causal: through x", "causal: both", "causal: direct")
# With a model, these are also evaluated on their other inputs, whose indices reach 1.
_ALL_INPUTS = ("no influence", "bouncing", "ishigami", "binary and categorical", "categorical")


def replicate_case(
    name: str, with_model: bool, design: str | None, n: int, seed: int
) -> list[Trial]:
    case = CASES[name]
    all_inputs = name == "no influence" or (with_model and name in _ALL_INPUTS)
    metrics = sorted({metric for metric, _ in case.truth}) if case.paths is None else None
    metrics = metrics and metrics + ["direct_gap", "indirect_gap"] * bool(case.gaps)
    arguments = case.get_arguments(with_model) | {"all_inputs": all_inputs, "metrics": metrics}
    draw, roles = {
        None: (case.draw, {}),
        "clusters": (case.draw_clustered, {"cluster": "person", "person": False}),
        "weights": (case.draw_weighted, {"weights": "weight"}),
    }[design]
    result = eh.sensitivity(draw(n, seed), jobs=1, **arguments, **roles)
    subjects = {" & ".join(row.attribute) for row in result.rows}
    trials = match_truth(result, {k: v for k, v in case.truth.items() if k[1] in subjects})
    for row, truth in case.match_true_gaps(result.rows):
        # The halves of a number are named after a median, which differs from draw to draw.
        trials.append(Trial(replace(row, group=None) if len(case.gaps) == 1 else row, truth))
    if name in _CAUSAL and design is None:
        is_correct = tuple(result.details["diagnosis"][0]["paths"]) == case.paths
        trials.append(Trial(Row("diagnosis", case.sensitive, estimate=float(is_correct), n=n), 1.0))
    return trials


def _build_cell(name: str, with_model: bool, n: int, design: str | None = None) -> Cell:
    variant = ("model" if with_model else "table") + f", {design}" * bool(design)
    replicate = partial(replicate_case, name, with_model, design)
    return Cell(f"{name} ({variant})", n, replicate, 400 if with_model and not design else 300)


_OTHERS = [name for name in CASES if name not in _CAUSAL]
# These read the target's column alone, so a model would change nothing.
_TARGET_ONLY = ("errors", "equal odds", "classifier")
_SMALL = ("no influence", "joint", "categorical", "minority: both", "intersectional")
_WITH_DESIGN = (
    *(("causal: both", True), ("minority: both", True), ("categorical", True)),
    *(("minority: through x", False), ("noisy score", False), ("noisy decision", False)),
)

CELLS = [
    *(_build_cell(name, with_model, 5_000) for name in _CAUSAL for with_model in (True, False)),
    *(_build_cell(n, True, 2_000) for n in _OTHERS if not CASES[n].noise and n not in _TARGET_ONLY),
    *(_build_cell(name, True, 300) for name in _SMALL),
    *(_build_cell(name, False, 1_000) for name in _OTHERS),
    *(
        _build_cell(*arguments, 2_000, design)
        for arguments in _WITH_DESIGN
        for design in ("clusters", "weights")
    ),
]


def run_checks(cells: pl.DataFrame) -> list[Check]:
    checks = [
        Check(
            f"Right diagnoses, at worst ({cell['setting']})",
            cell["mean"],
            cell["replications"],
            at_least=0.9,
        )
        for cell in cells.filter(metric == "diagnosis").iter_rows(named=True)
    ]
    return [select_worst(checks)] if checks else []
