"""The evidence (marginal likelihood) of a model from its posterior draws, and Bayes factors."""
