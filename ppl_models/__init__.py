"""PyMC models with their exact answers: Beta-Bernoulli, regressions, teaching targets."""

import lazy_loader

# The public names stand in __init__.pyi, so that a model without a formula never loads formulaic.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
