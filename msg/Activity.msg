# Everything that is measured in a room at one time.

Occupancy occupancy
bool paused           # by the `pause` service; the status is then UNKNOWN
uint32 capacity       # 0 if the room has none
bool over_capacity    # false while UNKNOWN
ZoneActivity[] zones  # in the order of occupancy.zones
LineTotals[] lines
