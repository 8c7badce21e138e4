# The people in a zone, and how long they have been there.

string name
int32 count -1         # -1 while unknown
uint32 capacity        # 0 if the zone has none
bool over_capacity     # false while unknown
float64 mean_dwell     # seconds, of the people now in the zone; 0 if it is empty or unknown
float64 longest_dwell
