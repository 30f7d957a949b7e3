"""Kernels of dense projections."""
