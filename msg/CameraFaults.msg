# The faults of one image. An image without a fault has no message.

std_msgs/Header header  # that of the image
string[] codes          # as in /diagnostics, such as image_dark
string[] messages       # one for each code
