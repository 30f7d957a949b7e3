"""Running a scheduled step on this process's ranks, eagerly or from a CUDA graph."""
