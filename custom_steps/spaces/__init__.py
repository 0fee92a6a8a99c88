"""Spaces: the coordinates in which a kernel moves a chain, and the density in them."""
