"""Multi-object tracking of one camera's detections."""
