"""For `--custom_module_dirs`, which puts the parent folder on `sys.path`: keep it alone there."""

import kimi_k3_vl.trtllm.factory  # noqa: F401
