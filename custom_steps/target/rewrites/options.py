"""The selection of rewrites with which a target is compiled."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RewriteOptions:
    """The rewrites to apply to a log density, to its gradient and to its terms.

    Attributes
    ----------
    fast_paths
        Use the GLM kernel, sufficient statistics, column splitting and SIMD functions, and pass
        constants as arguments instead of compiling them in.
    guard_cancellation
        Rewrite sums that lose all precision far from the data.
    """

    fast_paths: bool = True
    guard_cancellation: bool = True


ALL_REWRITES = RewriteOptions()
FALLBACKS = RewriteOptions(fast_paths=False), RewriteOptions(False, False)
"""The options to try, in order, if the compiled density differs from PyMC's."""
