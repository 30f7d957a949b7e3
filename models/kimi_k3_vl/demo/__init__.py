"""The demonstration model: a miniature K3 that ships in the package, and the tasks it can do."""

from kimi_k3_vl.weights.locate import DEMO as NAME
from kimi_k3_vl.weights.locate import DRAFTERS, STORED, locate

__all__ = ["DRAFTERS", "NAME", "STORED", "locate"]
