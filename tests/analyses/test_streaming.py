"""Results from a table read in parts, locally or on Dask, match those from a single part."""

import pickle
import re
import tracemalloc
from functools import partial

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import evenhand as eh
from benchmarks.generators.models import MODEL_SETTINGS
from evenhand._analyses import binning
from evenhand._io import limits, parquet
from tests.analyses.lookup import assert_same_rows, get_row

GROUPS = {"sensitive": ["group", "site"], "jobs": 1}
ANALYSES = {
    "audit": partial(
        eh.audit, outcome="outcome", prediction="prediction", metrics="model", **GROUPS
    ),
    "rates": partial(eh.audit, outcome="prediction", metrics=["rate", "raw_gap"], **GROUPS),
    "decision": partial(eh.impact, decision="outcome", adverse=False, **GROUPS),
    "score": partial(eh.impact, score="prediction", adverse=False, **GROUPS),
}


def draw_table(size):
    """Return rows sorted by group, so that most parts lack some groups. Some are unknown."""
    row = pl.int_range(pl.len())
    return (
        MODEL_SETTINGS["classifier"]
        .draw(size)
        .with_columns(
            pl.when(row % 11 > 0).then("group"),
            site=pl.when(row % 7 > 0).then(pl.format("site {}", row % 2)),
            weight=1 + row % 5 / 2,
            times=row % 3,
        )
    )


@pytest.mark.parametrize("analysis", ANALYSES)
@pytest.mark.parametrize("design", [{}, {"weights": "weight", "counts": "times"}])
def test_results_in_parts_match_single_part(analysis, design, monkeypatch):
    table, analyse = draw_table(700), partial(ANALYSES[analysis], **design)
    expected = analyse(table)
    monkeypatch.setattr(limits, "PARTITION_ROWS", 90)
    actual = analyse(table)
    assert_same_rows(actual, expected, 1e-6)
    assert actual.notes == expected.notes
    assert analyse(table, jobs=2).rows == actual.rows


@given(
    st.lists(st.tuples(st.integers(-20, 20), st.integers(1, 4), st.booleans()), max_size=60),
    st.integers(1, 30),
)
def test_median_in_parts_is_exact(rows, edge_count):
    rows = [(score / 4, count, "a" if is_known else None) for score, count, is_known in rows]
    rows += [(0.1, 1, "a"), (0.2, 2, "b")]
    table = pl.DataFrame(rows, {"s": pl.Float64, "n": pl.Int64, "g": pl.String}, orient="row")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "PARTITION_ROWS", 16)
        patch.setattr(binning, "_MEDIAN_EDGE_COUNT", edge_count)
        result = eh.impact(table, score="s", adverse=False, sensitive="g", counts="n", jobs=1)
    assert result.details["impact"]["median"] == np.median(np.repeat(table["s"], table["n"]))


def test_binned_auc_is_within_stated_error_and_exact_for_small_group(monkeypatch):
    narrow_scores = (
        pl.when(group="g2").then(0.5 + pl.col("prediction") * 1e-9).otherwise("prediction")
    )
    table = (
        MODEL_SETTINGS["classifier"].draw(30_000)[:20_100].with_columns(prediction=narrow_scores)
    )
    monkeypatch.setattr(limits, "PARTITION_ROWS", 3_000)
    monkeypatch.setattr(binning, "_GROUP_EDGE_RANGE", (128, 128))
    result = ANALYSES["audit"](table, sensitive="group", metrics="auc")
    errors = [
        abs(
            get_row(result, "auc", *group).estimate
            - roc_auc_score(*group_rows["outcome", "prediction"])
        )
        for group, group_rows in table.group_by("group", maintain_order=True)
    ]
    stated_error = float(re.search(r"more than (0\.\d+)", result.notes[-1])[1])
    assert 0 < max(errors) < 5e-4 < stated_error < 0.01
    assert errors[2] < 1e-12


@pytest.mark.parametrize("analysis", ["audit", "score"])
def test_memory_does_not_grow_with_rows(analysis, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PARTITION_ROWS", 20_000)
    monkeypatch.setattr(limits, "MAX_CACHED_PARTITIONS", 2)
    monkeypatch.setattr(binning, "_GROUP_EDGE_RANGE", (128, 128))
    # Late imports happen in this untraced run.
    draw_table(1_000).write_parquet(tmp_path / "t.parquet")
    ANALYSES[analysis](tmp_path / "t.parquet")
    peaks = []
    for size in (60_000, 600_000):
        draw_table(size).write_parquet(tmp_path / "t.parquet", row_group_size=20_000)
        tracemalloc.start()
        ANALYSES[analysis](tmp_path / "t.parquet")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, **options) as cluster:
        yield cluster


@pytest.mark.parametrize("analysis", ["audit", "decision", "score"])
def test_dask_workers_read_parquet_and_return_only_sums(analysis, cluster, tmp_path, monkeypatch):
    size, part_size = 400_000, 100_000
    draw_table(size).write_parquet(tmp_path, partition_by="times")
    monkeypatch.setattr(limits, "PARTITION_ROWS", part_size)
    monkeypatch.setattr(binning, "_GROUP_EDGE_RANGE", (128, 128))
    local_result = ANALYSES[analysis](tmp_path)

    local_reads, read = [], parquet._FileSlice.read
    monkeypatch.setattr(
        parquet._FileSlice,
        "read",
        lambda row_range, labels: local_reads.append(row_range) or read(row_range, labels),
    )
    result_sizes = record_result_sizes(monkeypatch)
    on_cluster = ANALYSES[analysis](tmp_path, scheduler=cluster.scheduler_address)

    assert on_cluster.rows == local_result.rows
    # One part is read locally, for the types of the columns and for questions.
    row_counts = {
        (row_range.file, row_range.start): row_range.row_count
        for row_range in sorted(local_reads, key=lambda s: s.row_count)
    }
    assert sum(row_counts.values()) == part_size
    assert len(result_sizes) >= 2 * size / part_size
    assert max(result_sizes) < part_size, "more than one byte per row was returned"


def record_result_sizes(monkeypatch):
    """Return a list that collects the size in bytes of each result from a worker."""
    from distributed import Future

    sizes, result = [], Future.result

    def record_result(future, *arguments):
        output = result(future, *arguments)
        sizes.append(len(pickle.dumps(output)))
        return output

    monkeypatch.setattr(Future, "result", record_result)
    return sizes


def test_curves_and_slopes_in_parts_match_single_part(monkeypatch):
    table = draw_table(30_000)
    expected = ANALYSES["audit"](table)
    monkeypatch.setattr(limits, "PARTITION_ROWS", 8_000)
    actual = ANALYSES["audit"](table)
    assert actual.details["model_curves"] == expected.details["model_curves"] != []
    for row, other_row in zip(actual.rows, expected.rows, strict=True):
        if row.metric == "calibration_slope":
            assert abs(row.estimate - other_row.estimate) < other_row.se / 10
