"""The embedded host: ranks, caches, graphs, the scheduler, the sampler and `LLM`."""
