"""Bayes factors for equality and order constraints on the parameters of one fitted model."""
