"""Synchronizes the cameras, and fuses their tracks into people on the floor."""
