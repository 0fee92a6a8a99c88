"""Chains whose distribution and autocorrelation are known."""

import numpy as np
from scipy import signal


def simulate_ar1(rng: np.random.Generator, rho: float, *shape: int) -> np.ndarray:
    """Draw stationary standard normal AR(1) chains along the last axis."""
    noise = rng.normal(size=shape)
    noise[..., 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise)
