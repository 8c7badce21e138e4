"""Frame sources, image and video codecs, and the count CSV."""
