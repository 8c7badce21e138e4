"""The occupancy history of a room: its SQLite database, and reports on it."""
