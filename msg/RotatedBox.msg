# A person in an image. Pixels count from the top left corner of the top left pixel.

int64 NO_ID=-1

float64 center_x
float64 center_y
float64 width
float64 height
float64 angle        # radians, clockwise on screen
float64 score        # 0 to 1; 0 with a uniform `appearance` announces a corrected object
int64 track_id -1    # unique within one camera; NO_ID for a detection

# Fractions of the box in 12 hue bins and 4 gray bins. Empty or all zero where unknown.
# Where the room's fusion asks for them, 256 bins of hue follow, and then 2,048 values of a CTL
# embedding. So the length is 16, 272, 2,064 or 2,320.
float32[] appearance
