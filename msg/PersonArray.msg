# All people in a room at one time.

std_msgs/Header header  # frame_id is the room's name
Person[] people
