# How often a line has been crossed since the last reset.

string name
uint64 total_in
uint64 total_out
