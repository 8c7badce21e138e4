"""Times every stage through the library, the command line and ROS topics."""
