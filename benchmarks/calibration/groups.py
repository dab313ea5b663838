"""The allowances for small groups, on distributions that the coverage study does not use.

Run `python -m benchmarks.calibration.groups [REPLICATIONS]`.
"""

from functools import partial

import numpy as np

from benchmarks.calibration.variants import compare_variants
from evenhand._metrics import get_metric
from evenhand._metrics.by_group import ObservedRows
from evenhand._stats.sampling import Partition, Sample

REFERENCE_SIZE = 200
VARIANTS = {
    "no pooled spread": {"SMALL_GROUP_SIZE": 1.001},
    "SMALL_GROUP_SIZE 15": {"SMALL_GROUP_SIZE": 15},
    "SMALL_GROUP_SIZE 60": {"SMALL_GROUP_SIZE": 60},
    "no Kish floor": {"KISH_DECAY_COUNT": 1e-9},
    "KISH_DECAY_COUNT 6": {"KISH_DECAY_COUNT": 6.0},
    "no correlation doubt": {"CORRELATION_DOUBT": 0.0},
    "CORRELATION_DOUBT 1": {"CORRELATION_DOUBT": 1.0},
}


def prepare_analysis(name, rows, sample, truth):
    """Return a function that yields a small group's interval, and its gap's from a large one."""
    groups = 1 * (np.arange(sample.row_count) < REFERENCE_SIZE)
    metric = get_metric(name)
    sums = metric.compute_sums([rows], Partition.from_sample(sample).split_blocks(groups, 2))

    def analyse():
        values = metric.compute_values(sums)
        small_group = values[[0]]
        yield name, *small_group.compute_bounds(0.95)[:, 0], truth
        yield f"{name} gap", *(small_group - values[[1]]).compute_bounds(0.95)[:, 0], 0.0

    return analyse


def draw_skewed(shape, group_size, seed):
    pay = np.random.default_rng(seed).gamma(shape, size=REFERENCE_SIZE + group_size)
    return prepare_analysis("rate", ObservedRows(pay), Sample(len(pay)), shape)


def draw_rare(rate, group_size, seed):
    rng, size = np.random.default_rng(seed), REFERENCE_SIZE + group_size
    sample = Sample(size, weights=rng.pareto(3, size) + 0.1)
    return prepare_analysis("rate", ObservedRows(rng.random(size) < rate), sample, rate)


def draw_calibrated(concentration, group_size, seed):
    rng, size = np.random.default_rng(seed), REFERENCE_SIZE + group_size
    score = rng.beta(concentration, 2 * concentration, size)
    rows = ObservedRows(rng.random(size) < score, score=score)
    return prepare_analysis("calibration", rows, Sample(size), 0.0)


SETTINGS = {
    f"{draw.__name__.removeprefix('draw_')} {value}, {group_size} rows": partial(
        draw, value, group_size
    )
    for draw, value, sizes in (
        (draw_skewed, 0.7, (4, 12)),
        (draw_skewed, 3.0, (8,)),
        (draw_rare, 0.04, (40, 150)),
        (draw_calibrated, 0.1, (5, 15)),
    )
    for group_size in sizes
}

if __name__ == "__main__":
    compare_variants("groups", SETTINGS, VARIANTS, 1_000)
