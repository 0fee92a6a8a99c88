"""Long calibrations: `pytest -n 2 benchmarks/calibration`."""
