"""What a running room needs around its pipeline. The nodes and `fisheye serve` share it."""
