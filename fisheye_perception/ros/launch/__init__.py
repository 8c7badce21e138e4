"""What the launch files start, and how."""
