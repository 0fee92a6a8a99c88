"""Approximate conditionals of latent variables, shared by kernels, search and evidence."""
