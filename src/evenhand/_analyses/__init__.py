"""The analyses. Each is a module that satisfies `Analysis`, and `_pipeline` runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from evenhand._options import TableOptions
from evenhand._results.document import Row
from evenhand.details import Details, RunExtras

if TYPE_CHECKING:
    import polars as pl

    from evenhand._analyses.impact.selections import SelectionStep
    from evenhand._analyses.model_audit import Model
    from evenhand._analyses.rules.rule import Rule
    from evenhand._data.dataset import Dataset

OptionsT = TypeVar("OptionsT", bound=TableOptions, contravariant=True)


class RatioSource(NamedTuple):
    """A selection whose impact ratios a gate can judge.

    `steps` has the selection end to end, and then any stages. `model` names one of several.
    """

    table: Dataset
    steps: Sequence[SelectionStep]
    model: str | None = None
    exclude_small: bool = False


@dataclass(frozen=True, kw_only=True)
class Estimation:
    """What an analysis found, before any amount is suppressed or a gate is judged.

    Attributes:
        table: the table as it was finally read. Its notes precede `notes`.
        rows: the estimates, adjusted for multiplicity.
        run: further keys for the record of the run.
        adverse: whether more is a harm, or None if that is not known.
        limits: the gate's limit on each metric.
        summarize: returns the details that follow from the rows once they are suppressed.
    """

    table: Dataset
    rows: list[Row]
    notes: list[str]
    details: Details
    run: RunExtras = field(default_factory=RunExtras)
    adverse: bool | None = None
    limits: Mapping[str, float] = field(default_factory=dict)
    models: Sequence[Model] = ()
    ratio_sources: Sequence[RatioSource] = ()
    summarize: Callable[[Sequence[Row]], Details] = lambda rows: {}
    people: pl.DataFrame | None = None
    rule: Rule | None = None


class Analysis(Protocol[OptionsT]):
    def open_table(self, data: object, options: OptionsT) -> Dataset:
        """Open `data`, or raise the questions that this analysis has of it."""

    def estimate_table(self, table: Dataset, options: OptionsT) -> Estimation:
        """Return the estimates for a `table` that `open_table` gave."""
