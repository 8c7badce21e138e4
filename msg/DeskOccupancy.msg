# The state of each desk of a room at one time.

uint8 FREE=0
uint8 OCCUPIED=1
uint8 UNKNOWN=2      # no live camera covers it, or it may be within its hold time

Activity activity    # of the same instant; the stamp is in activity.occupancy.header
int32 free_count -1  # -1 if no desk is known to be free, unless all are occupied
string[] names
uint8[] states       # one for each name
