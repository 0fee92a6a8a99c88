"""Tests of samplers: exact tests of a kernel, calibration, and comparison with other samplers."""
