"""The metrics that adjust for features: partition the rows, fit nuisances, sum and diagnose."""
