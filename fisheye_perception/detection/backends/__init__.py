"""Preprocessing, inference and postprocessing of each model, for one camera."""
