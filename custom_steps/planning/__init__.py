"""From the structure of a model to its kernels: ordered rules, and the selector."""
