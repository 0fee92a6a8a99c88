"""Tuning: from what a kernel reports to its parameters."""
