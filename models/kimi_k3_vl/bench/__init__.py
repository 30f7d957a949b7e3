"""Benchmarks of one real-size rank."""

from pathlib import Path

REAL_SIZE = Path(__file__).parent / "real_size"  # the published text model's dimensions
