"""Checks of simulated values against bounds."""

from dataclasses import dataclass

import polars as pl

coverage, metric, setting = pl.col("coverage"), pl.col("metric"), pl.col("setting")
is_null_cmi = (metric == "cmi") & (pl.col("truth") == 0)
THRESHOLDED = ("parity", "opportunity")


@dataclass(frozen=True)
class Check:
    """A `value` and its bounds. `margin` is how far Monte Carlo error alone could exceed them."""

    description: str
    value: float
    replications: int
    at_least: float | None = None
    at_most: float | None = None
    margin: float = 0.0
    format_spec: str = ".1%"

    @property
    def excess(self) -> float:
        below = 0 if self.at_least is None else self.at_least - self.value
        above = 0 if self.at_most is None else self.value - self.at_most
        return max(below, above, 0)

    @property
    def is_missed(self) -> bool:
        return self.excess > self.margin + 1e-12

    @property
    def table_row(self) -> tuple[str, ...]:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        bound = ", ".join(f"{k} {v:{self.format_spec}}" for k, v in bounds.items() if v is not None)
        verdict = "missed within simulation error" if self.excess > 1e-12 else "met"
        values = format(self.value, self.format_spec), f"{self.replications:,}", bound
        return self.description, *values, "**missed**" if self.is_missed else verdict


def check_proportion(description: str, value: float, replications: int, **bounds: float) -> Check:
    """Return a check whose margin is the binomial 2.5% tail at the nearer of `bounds`."""
    from scipy.stats import binom

    bound = min(bounds.values(), key=lambda bound: abs(bound - value))
    critical_value = (
        binom.ppf(0.025 if value < bound else 0.975, replications, bound) / replications
    )
    # The summaries are stored to five decimals.
    return Check(
        description, value, replications, margin=abs(critical_value - bound) + 1e-5, **bounds
    )


def select_worst(checks: list[Check]) -> Check:
    """Return a failed check if there is one, and otherwise the one nearest to its bound."""

    def rank_severity(check: Check) -> tuple[bool, float]:
        signed_value = check.value if check.at_most is not None else -check.value
        return check.is_missed, signed_value

    return max(checks, key=rank_severity)


def count_draws(cells: pl.DataFrame) -> int:
    """Return the number of tables drawn. Estimates from one table are dependent, so count once."""
    return cells.group_by("setting", "n").agg(pl.col("replications").max())["replications"].sum()


def compute_pooled_mean(cells: pl.DataFrame, value: pl.Expr) -> float | None:
    """Return the mean of `value` over `cells`, weighted by their replications."""
    weight = pl.col("replications").filter(value.is_not_null()).sum()
    total = (value * pl.col("replications")).sum()
    return cells.select(pl.when(weight > 0).then(total / weight)).item()


def format_cell(cell: dict) -> str:
    return f"`{cell['metric']}`, {cell['setting']}, {cell['n']:,} rows"


def check_width(name: str, cells: pl.DataFrame) -> list[Check]:
    """Check the standard error of metric `name` against its empirical standard deviation."""
    # The inverse of a standard deviation from few replications is biased upward.
    cells = cells.filter(pl.col("se_over_spread").is_not_null(), pl.col("replications") >= 20)
    if cells.is_empty():
        return []
    bound, count = 1.5 if name in THRESHOLDED else 1.2, count_draws(cells)
    ratio = compute_pooled_mean(cells, pl.col("se_over_spread"))
    return [Check(f"`{name}`: s.e. ÷ spread", ratio, count, None, bound, format_spec=".2f")]


def check_false_alarms(cells: pl.DataFrame) -> list[Check]:
    """Check the `false_alarm` trials, which are 1 or 0 and whose subject is a metric."""
    description = "False alarms of simultaneous intervals, at worst"
    checks = [
        Check(
            f"{description} (`{name}`)",
            compute_pooled_mean(metric_cells, pl.col("mean")),
            count_draws(metric_cells),
            at_most=0.07,
        )
        for (name,), metric_cells in cells.filter(metric == "false_alarm").group_by(
            "subject", maintain_order=True
        )
    ]
    return [select_worst(checks)] if checks else []


def check_null_rejections(cells: pl.DataFrame) -> list[Check]:
    if (nulls := cells.filter(is_null_cmi)).is_empty():
        return []
    rate = compute_pooled_mean(nulls, pl.col("rejection"))
    return [Check("`cmi`: rejections under independence", rate, count_draws(nulls), at_most=0.07)]
