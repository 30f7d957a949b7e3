"""For maintainers: copies of targets, and test lists. Works on a checkout's text; no torch."""
