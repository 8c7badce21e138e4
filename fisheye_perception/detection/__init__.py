"""Person detection in one camera's images."""
