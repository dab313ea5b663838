"""Summaries of trials, with one row per setting, size, metric and subject."""

from pathlib import Path

import polars as pl

from benchmarks.coverage.cells import SUITES

SUMMARY_DIRECTORY = Path("docs/coverage")
_KEY_COLUMNS = {"setting": pl.String, "size": pl.Int64, "held_aside": pl.Boolean}
_KEY_COLUMNS |= {"metric": pl.String, "subject": pl.String}
_NUMERIC_COLUMNS = ("estimate", "se", "low", "high", "p_value", "truth")
_NUMERIC_COLUMNS += ("rival_estimate", "rival_low", "rival_high")


def summarise(trials: list[dict]) -> pl.DataFrame:
    """Return the summary of `trials`. `declined` counts those with no estimate."""
    schema = _KEY_COLUMNS | dict.fromkeys(_NUMERIC_COLUMNS, pl.Float64)
    frame = pl.DataFrame({name: [trial.get(name) for trial in trials] for name in schema}, schema)
    estimate, truth = pl.col("estimate"), pl.col("truth")
    error, width = estimate - truth, pl.col("high") - pl.col("low")
    baseline_error = pl.col("rival_estimate") - truth
    error_ratio, error_ratio_se = _estimate_ratio(error**2, baseline_error**2, power=0.5)
    width_ratio, width_ratio_se = _estimate_ratio(
        width, pl.col("rival_high") - pl.col("rival_low"), power=1
    )

    def compute_coverage(prefix: str) -> pl.Expr:
        return truth.is_between(
            pl.col(f"{prefix}low") - 1e-9, pl.col(f"{prefix}high") + 1e-9
        ).mean()

    return (
        frame.group_by(list(_KEY_COLUMNS), maintain_order=True)
        .agg(
            replications=estimate.count(),
            declined=estimate.null_count(),
            truth=truth.mean(),
            mean=estimate.mean(),
            coverage=compute_coverage(""),
            bias=error.mean(),
            spread=error.std(),
            error=(error**2).mean().sqrt(),
            se=pl.col("se").mean(),
            se_over_spread=pl.when(error.std() > 1e-7).then(pl.col("se").mean() / error.std()),
            width=width.mean(),
            rejection=(pl.col("p_value") < 0.05).mean(),
            rival_coverage=compute_coverage("rival_"),
            error_ratio=error_ratio,
            error_ratio_se=error_ratio_se,
            width_ratio=width_ratio,
            width_ratio_se=width_ratio_se,
        )
        .rename({"size": "n"})
    )


def _estimate_ratio(
    numerator: pl.Expr, denominator: pl.Expr, power: float
) -> tuple[pl.Expr, pl.Expr]:
    """Return the ratio of two paired means to this `power`, and its delta-method standard error."""
    is_paired = numerator.is_not_null() & denominator.is_not_null()
    numerator, denominator = numerator.filter(is_paired), denominator.filter(is_paired)
    ratio = (numerator.mean() / denominator.mean()) ** power
    influence = numerator / numerator.mean() - denominator / denominator.mean()
    return ratio, power * ratio * influence.std() / is_paired.sum().sqrt()


def load_summaries() -> dict[str, pl.DataFrame]:
    """Return the stored summary of each suite that has been run."""
    paths, schema = [SUMMARY_DIRECTORY / f"{suite}.csv" for suite in SUITES], summarise([]).schema
    return {path.stem: pl.read_csv(path, schema=schema) for path in paths if path.exists()}


def store_summary(suite: str, summary: pl.DataFrame, keep_others: bool) -> None:
    """Write `summary`. With `keep_others`, stored rows of other settings stay, in their order."""
    path = SUMMARY_DIRECTORY / f"{suite}.csv"
    if keep_others:
        stored = pl.read_csv(path, schema=summary.schema)
        settings = pl.concat([stored, summary])["setting"].unique(maintain_order=True)
        summary = pl.concat([stored.join(summary, "setting", "anti"), summary]).sort(
            pl.col("setting").cast(pl.Enum(settings)), maintain_order=True
        )
    SUMMARY_DIRECTORY.mkdir(parents=True, exist_ok=True)
    summary.write_csv(path, float_precision=5)
