"""Residual updates, fused with the norms that follow them."""
