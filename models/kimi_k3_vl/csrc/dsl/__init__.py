"""What the CuTe DSL kernels share."""
