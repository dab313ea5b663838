"""Hiring across many requisitions, from 150 applicants to 50,000."""

from functools import partial

from benchmarks.coverage import like_for_like
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.generators.requisitions import build_requisitions

IS_SHARP = True
run_checks = like_for_like.run_checks
# By number of rows: requisitions, recruiters and replications.
_SIZES = {150: (12, 3, 90), 1_500: (150, 10, 48), 6_000: (500, 30, 16), 50_000: (3_000, 100, 4)}
_TUNING = {
    "openings": {},
    "planted": {"odds_ratio": 0.6},
    "recruiters_codes": {"recruiters": True, "as_codes": True},
    "curved": {"curved": True},
}
_HELD_ASIDE = {
    "rare": {"base_rate": 0.07},
    "weighted_planted": {"sampling": "weighted", "recruiters": True, "odds_ratio": 0.7},
}
_SETTINGS = _TUNING | _HELD_ASIDE
_LARGE_SETTINGS = ("openings", "rare")


def replicate(name: str, n: int, seed: int) -> list[Trial]:
    (openings, recruiters, _), options = _SIZES[n], _SETTINGS[name]
    setting = build_requisitions(
        openings, **options | {"recruiters": recruiters * options.get("recruiters", False)}
    )
    truth = setting.truth | {("adjusted_odds_ratio", "B"): options.get("odds_ratio", 1.0)}
    return like_for_like.run_trials(setting.draw(n, seed), setting.options, truth, seed)


CELLS = [
    Cell(name, n, partial(replicate, name), replications, held_aside=name in _HELD_ASIDE)
    for name in _SETTINGS
    for n, (_, _, replications) in _SIZES.items()
    if n < 50_000 or name in _LARGE_SETTINGS
]
