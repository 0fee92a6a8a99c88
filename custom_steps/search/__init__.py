"""The search for a posterior's modes and their masses, before any chain runs."""
