"""Whether a run converged, and whether it agrees with an exact answer."""
