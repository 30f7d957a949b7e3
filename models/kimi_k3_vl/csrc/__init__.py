"""Kernels, one a file: `NAME.cu` in CUDA C++, `NAME.py` in CuTe DSL."""
