"""Metrics for detection, tracking and cross-camera matching."""
