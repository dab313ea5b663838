"""Moment sums, estimates, confidence intervals and tests. Everything here works on arrays."""
