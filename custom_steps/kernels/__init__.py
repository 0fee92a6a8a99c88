"""Markov kernels, one to a file. `kernel` says what a new one has to provide."""
