"""Rerun the same tables with an allowance changed, and tabulate coverage and width."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

from evenhand._stats import allowances

Variants = Mapping[str, Mapping[str, object]]
# A metric, the bounds of its interval, and its true value.
Trial = tuple[str, float, float, float]


def compare_variants(
    name: str,
    settings: Mapping[str, Callable[[int], Callable[[], Iterable[Trial]]]],
    variants: Variants,
    replications: int,
) -> None:
    """Write `{name}.csv`, with the coverage and width under each of `variants`.

    Each of `settings` draws a table from a seed, and returns a function that analyses it.
    The command line may give the number of replications. Widths are relative to the shipped ones.
    """
    replications = int(sys.argv[1]) if len(sys.argv) > 1 else replications
    trials = defaultdict(list)
    for setting, draw in settings.items():
        for seed in range(replications):
            analyse = draw(seed)
            for variant, values in {"shipped": {}, **variants}.items():
                with patch.multiple(allowances, **values) if values else nullcontext():
                    for metric, low, high, truth in analyse():
                        trials[setting, metric, variant].append((low <= truth <= high, high - low))
    rows = []
    for (setting, metric, variant), results in trials.items():
        coverage, width = np.mean(results, axis=0)
        shipped = np.mean(trials[setting, metric, "shipped"], axis=0)
        relative_width = width / shipped[1]
        if variant == "shipped" or abs(relative_width - 1) > 1e-3 or coverage != shipped[0]:
            rows.append((setting, metric, variant, len(results), coverage, relative_width))
    columns = ["setting", "metric", "variant", "intervals", "coverage", "width"]
    frame = pl.DataFrame(rows, columns, orient="row")
    frame.write_csv(Path(__file__).with_name(f"{name}.csv"), float_precision=3)
    coverage = pl.col("coverage")
    summary = frame.group_by("variant", maintain_order=True).agg(
        cells=pl.len(), mean=coverage.mean(), lowest=coverage.min(), width=pl.col("width").mean()
    )
    with pl.Config(tbl_rows=-1, float_precision=3, fmt_str_lengths=40):
        print(summary)


@contextmanager
def patch_with_cache(target: object, name: str, cache: dict, key=lambda *arguments: 0) -> Iterator:
    """Memoise `target.name` by `key`. Allowances act after the fits, so variants share those."""
    original = getattr(target, name)

    def call_cached(*arguments, **options):
        if (cache_key := (name, key(*arguments))) not in cache:
            cache[cache_key] = original(*arguments, **options)
        return cache[cache_key]

    with patch.object(target, name, call_cached):
        yield
