"""The rule on small numbers: no amount of under `min_size` people is shown, or can be derived.

A published mean gives away its group's total, and totals subtract. So groups are published in
turn, and one is withheld if some linear combination of it and those before would isolate so
few people. This is complementary cell suppression: Cox (1980), "Suppression methodology and
statistical disclosure control".
"""

import numpy as np

from evenhand._arrays import Bools, Floats

_TOLERANCE = 1e-9
# Random directions, which tell apart the sets of up to that many small cells.
_MAX_DIRECTIONS = 16


def find_publishable(members: Bools, head_counts: Floats, min_size: int = 3) -> Bools:
    """Return which sets of people may have their amounts shown. Earlier sets are preferred.

    `members` has shape (sets, cells). The cells are disjoint, and hold `head_counts` people.

    >>> everyone, most, one = [1, 1], [1, 0], [0, 1]
    >>> find_publishable(np.array([most, one, everyone], dtype=bool), np.array([50, 1])).tolist()
    [True, False, False]
    """
    members, head_counts = members[:, head_counts > 0], head_counts[head_counts > 0]
    is_shown = np.ones(len(members), dtype=bool)
    if not (head_counts < min_size).any():
        return is_shown
    basis, rank = np.empty((min(members.shape), len(head_counts))), 0
    # Random changes to the cells' totals that would leave every published total as it is.
    null_space = np.random.default_rng(0).normal(
        size=(len(head_counts), min(min_size, _MAX_DIRECTIONS))
    )
    for index, member in enumerate(members.astype(float)):
        direction = member - (basis[:rank] @ member) @ basis[:rank]
        if (length := np.linalg.norm(direction)) < np.sqrt(_TOLERANCE):
            continue
        direction /= length
        remaining = null_space - np.outer(direction, direction @ null_space)
        if _find_isolated(remaining, head_counts, min_size).any():
            is_shown[index] = False
        else:
            basis[rank], rank, null_space = direction, rank + 1, remaining
    return is_shown


def _find_isolated(null_space: Floats, head_counts: Floats, min_size: int) -> Bools:
    """Return small cells that cannot move, or else some that only move together, and hold too few
    people even so."""
    lengths = np.linalg.norm(null_space, axis=1)
    is_isolated = (head_counts < min_size) & (lengths < _TOLERANCE)
    small = np.flatnonzero(head_counts < min_size - 1)
    if is_isolated.any() or not len(small):
        return np.asarray(is_isolated)
    directions = np.abs(null_space[small]) / lengths[small, None]
    order = np.lexsort((head_counts[small], directions[:, 0].round(7)))
    is_parallel = np.abs(np.diff(directions[order], axis=0)).max(axis=1) < _TOLERANCE
    sizes = head_counts[small[order]]
    is_isolated[small[order[1:]]] = is_parallel & (sizes[1:] + sizes[:-1] < min_size)
    if min_size > 3 and not is_isolated.any():
        is_isolated[small] = _find_dependent(null_space[small], head_counts[small], min_size)
    return np.asarray(is_isolated)


def _find_dependent(null_space: Floats, head_counts: Floats, min_size: int) -> Bools:
    """Return the cells whose moves are a combination of a few others'. It tries the smallest
    cells as the others, and so is not an exhaustive search."""
    order = np.argsort(head_counts, kind="stable")
    basis = order[: null_space.shape[1]]
    basis = basis[np.abs(np.linalg.qr(null_space[basis].T).R.diagonal()) > np.sqrt(_TOLERANCE)]
    coefficients = np.linalg.lstsq(null_space[basis].T, null_space.T)[0]
    is_spanned = np.abs(null_space - coefficients.T @ null_space[basis]).max(axis=1) < np.sqrt(
        _TOLERANCE
    )
    is_spanned[basis] = False
    sizes = head_counts + head_counts[basis] @ (np.abs(coefficients) > np.sqrt(_TOLERANCE))
    return np.asarray(is_spanned & (sizes < min_size))


def find_publishable_in_strata(
    members: Bools, head_counts: Floats, overall: Bools, people_recur: bool, min_size: int = 3
) -> Bools:
    """Return which sets may be shown in each stratum, beside those that are shown `overall`.

    `head_counts` has shape (strata, cells). Each stratum is first made safe on its own. Then, while
    the overall totals less the strata would isolate a few people, the smallest stratum that helps
    is withheld. If `people_recur`, a cell's few in several strata may be the same people.

    >>> groups, people = np.eye(2, dtype=bool), np.array([[9, 1], [9, 5], [9, 9]])
    >>> find_publishable_in_strata(groups, people, np.ones(2, bool), False).tolist()
    [[True, False], [True, False], [True, True]]
    """
    is_small = (head_counts > 0) & (head_counts < min_size)
    is_shown = np.ones((len(head_counts), len(members)), dtype=bool)
    if not is_small.any():
        return is_shown
    is_shown[:, ~overall] = False
    for stratum in np.flatnonzero(is_small.any(axis=1)):
        is_shown[stratum, overall] = find_publishable(
            members[overall], head_counts[stratum], min_size
        )
    strata, cells = np.nonzero(head_counts)
    starts = np.searchsorted(strata, np.arange(len(head_counts) + 1))
    width = min(min_size, _MAX_DIRECTIONS)
    changes = np.random.default_rng(0).normal(size=(len(cells), width))
    stacked = np.hstack([changes, members[overall].T[cells]])
    projected, stale_strata = np.empty_like(stacked), np.arange(len(head_counts))
    while True:
        for stratum in stale_strata:
            rows = slice(starts[stratum], starts[stratum + 1])
            projected[rows] = _project_out(members[is_shown[stratum]].T[cells[rows]], stacked[rows])
        null_space = _project_out(projected[:, width:], projected[:, :width])
        is_exposed = _find_isolated(null_space, head_counts[strata, cells], min_size)
        if people_recur:
            is_small_cell = is_small[strata, cells]
            joined = [
                np.bincount(cells, is_small_cell * column, head_counts.shape[1])
                for column in null_space.T
            ]
            is_exposed |= is_small_cell & (np.abs(joined).max(axis=0) < _TOLERANCE)[cells]
        if not is_exposed.any() or not is_shown.any():
            return is_shown
        cell = cells[is_exposed.argmax()]
        is_helpful = (head_counts[:, cell] > 0) & is_shown[:, members[:, cell]].any(axis=1)
        sets = members[:, cell] if is_helpful.any() else np.ones(len(members), dtype=bool)
        sizes = head_counts[:, cell] if is_helpful.any() else head_counts.sum(axis=1)
        is_candidate = is_helpful if is_helpful.any() else is_shown.any(axis=1)
        stale_strata = np.array([np.where(is_candidate, sizes, np.inf).argmin()])
        is_shown[stale_strata[0], sets] = False


def _project_out(fixed: Floats | Bools, changes: Floats) -> Floats:
    """Return the part of `changes` that moves none of the totals whose columns are `fixed`."""
    axes, sizes, _ = np.linalg.svd(1.0 * fixed, full_matrices=False)
    axes = axes[:, sizes > np.sqrt(_TOLERANCE)]
    return np.asarray(changes - axes @ (axes.T @ changes))
