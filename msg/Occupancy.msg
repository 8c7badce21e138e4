# How many people are in a room, and the status of that count.

uint8 OK=0
uint8 DEGRADED=1  # a camera is missing or has a fault: the count may be wrong
uint8 UNKNOWN=2   # there is no count

std_msgs/Header header
uint8 status 2
int32 count -1    # -1 while UNKNOWN
ZoneCount[] zones
string[] live_cameras
