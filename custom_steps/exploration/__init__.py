"""Independent pilot chains, which find the modes that a kernel cannot move between."""
