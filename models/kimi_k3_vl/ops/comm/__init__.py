"""Exchanges between ranks through Lamport buffers."""
