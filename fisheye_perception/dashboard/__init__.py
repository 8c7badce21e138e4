"""The web dashboard of a room: live state, a zone editor, JSON and Prometheus metrics."""
