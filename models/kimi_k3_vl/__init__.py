"""Kimi K3 as routed modeling_v2 targets."""
