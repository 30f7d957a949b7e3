"""The targets as a TensorRT-LLM model. Importing `factory` registers them with that host."""

# Some hosts read `TRTLLM_MODELING_V2` themselves, and then never ask the registry.
OWN_MODE_VARIABLE = "KIMI_K3_MODELING_V2"
