# The people in a named part of a room.

string name
int32 count  # -1 while unknown
