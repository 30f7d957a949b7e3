"""Speculative decoding: the drafter's attention, the distributed argmax and acceptance."""
