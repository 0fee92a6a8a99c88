"""Metropolis-Hastings for PyMC: proposals, a step method and a compiled driver."""

import lazy_loader

# The public names stand in __init__.pyi and load on first use, so that the diagnostics and file
# helpers can be imported without PyMC.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
