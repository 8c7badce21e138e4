"""The stages that hold all policy. They import no ROS, and take the time as an argument."""
