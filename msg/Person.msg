# One person, fused across all cameras.

int64 id                        # unique within the room
geometry_msgs/Point position    # meters, on the floor
float64[4] covariance           # of x and y, row-major, in square meters
geometry_msgs/Vector3 velocity  # meters per second
string[] cameras                # that detect the person now; empty while a missed detection is bridged
