"""Generators of tables with known true values, which only the benchmarks and tests use."""
