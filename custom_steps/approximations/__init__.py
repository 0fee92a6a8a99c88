"""Distributions fitted to a posterior, shared by the proposals and the evidence.

Each provides `draw(rng, count)` and `log_density(points)`.
"""
