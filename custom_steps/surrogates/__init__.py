"""Surrogates of costly Python Ops (simulators), and the bookkeeping of the true calls."""
