"""Counts rooms, zones, lines and buildings."""
