"""Benchmarks of one real-size rank, and of a running server."""

from pathlib import Path

REAL_SIZE = Path(__file__).parent / "real_size"  # It holds the published model's dimensions.
