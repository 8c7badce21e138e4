"""Synthetic rooms and people, with ground truth."""
