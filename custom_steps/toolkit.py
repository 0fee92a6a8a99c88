"""All that the project's other packages may use of this one, beyond its public names.

The names stand in toolkit.pyi and load on first use, so that a report needs no PyMC.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("custom_steps", __file__)
