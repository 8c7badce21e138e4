"""Self-calibration of lenses and poses from moving people."""
