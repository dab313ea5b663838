"""Cross-fitted predictions of what a least-squares projection leaves."""
