"""The attribution of a gap to the features, by Shapley values."""
