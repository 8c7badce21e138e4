"""The `fisheye` command."""
