# The people in one image.

std_msgs/Header header  # that of the image
uint32 image_width
uint32 image_height
RotatedBox[] boxes
