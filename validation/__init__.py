"""Convergence diagnostics, checks against exact answers, sampler tests, evidence and reports."""

import lazy_loader

# The public names stand in __init__.pyi and load on first use, so that diagnosing a saved result
# does not pay for importing PyMC, nor computing an evidence for importing matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
