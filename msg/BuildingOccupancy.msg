# How many people are in a building's rooms, and the status of that count.

uint8 OK=0
uint8 DEGRADED=1         # a room is missing or DEGRADED, so the count may be wrong
uint8 UNKNOWN=2          # all rooms are missing

std_msgs/Header header
uint8 status 2
int32 count -1           # -1 while UNKNOWN
ZoneCount[] rooms        # every room; -1 for a missing one
string[] missing_rooms
string[] degraded_rooms  # counted, with the status DEGRADED
