"""Deciding which requests run in each step, and which cache blocks they hold."""
