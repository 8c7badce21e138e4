"""`fisheye serve`: rooms, their outputs and a building's total in one process, without ROS."""
