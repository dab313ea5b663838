"""Least squares with fixed effects, and the choice of its terms."""
