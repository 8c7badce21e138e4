"""Box files and labeled datasets."""
