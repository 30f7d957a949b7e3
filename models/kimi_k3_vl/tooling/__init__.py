"""Maintainers' tools for targets and test lists. They read a checkout's text, without torch."""
