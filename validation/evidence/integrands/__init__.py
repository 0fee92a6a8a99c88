"""Transformations of a density that preserve its integral and make it easier to estimate."""
