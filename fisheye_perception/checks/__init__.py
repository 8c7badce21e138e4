"""The checks of `fisheye check` and `fisheye init`. They store and publish nothing."""
