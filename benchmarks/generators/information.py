"""The grid of Asemota and Hooker (2025), "Targeted learning for inference on data fairness"."""

import numpy as np
from scipy.special import expit, ndtri

from evenhand._arrays import Floats
from evenhand.simulate._settings import (
    Columns,
    Setting,
    name_features,
    stack_features,
    to_two_groups,
)


def build_cmi_setting(c: float) -> Setting:
    """Return the setting in which outcome and group share a uniform confounder of weight `c`."""

    def compute_moments(columns: Columns) -> tuple[Floats, Floats]:
        """Return P(Y = 1 | x), which is also P(G = 1 | x), and P(Y = G = 1 | x)."""
        centre = expit(stack_features(columns).sum(axis=0))
        if c == 0:
            return centre, centre**2
        # Given the confounder, each probability is uniform around `centre`, clipped to [0, 1].
        low, high = (centre - c / 2).clip(0), (centre + c / 2).clip(None, 1)
        excess = centre + c / 2 - high
        return ((high**2 - low**2) / 2 + excess) / c, ((high**3 - low**3) / 3 + excess) / c

    def compute_means(columns: Columns) -> Floats:
        marginal, joint = compute_moments(columns)
        return np.array([(marginal - joint) / (1 - marginal), joint / marginal])

    return Setting(
        f"cmi_grid_{c:g}",
        f"Asemota and Hooker's grid for conditional information, at c = {c:g}.",
        3,
        lambda uniform: name_features(ndtri(uniform)),
        lambda columns: to_two_groups(compute_moments(columns)[0]),
        compute_means,
    )


CMI_GRID: tuple[Setting, ...] = tuple(build_cmi_setting(step / 2) for step in range(9))
