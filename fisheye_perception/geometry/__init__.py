"""Rotated boxes, assignment, lenses, camera poses and dewarping."""
