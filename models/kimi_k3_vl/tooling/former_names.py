"""What release 0.1.0 called things, so that its lists, waivers and targets keep working."""

import functools
import re

# This maps a test file's path under `tests/` to the path that it had.
FILES = {
    "chat/grammar/test_constraint.py": "chat/test_grammar.py",
    "chat/images/test_inputs.py": "chat/test_album.py",
    "chat/images/test_preprocess.py": "test_images.py",
    "chat/images/test_sources.py": "chat/test_sources.py",
    "chat/test_tokenizer.py": "test_tokenizer.py",
    "config/test_options.py": "test_options.py",
    "distributed/backends/test_in_process.py": "runner/test_ranks.py",
    "distributed/backends/test_mpi.py": "runner/test_mpi.py",
    "distributed/test_exchange.py": "layers/test_exchange.py",
    "distributed/test_peer_memory.py": "test_peer_memory.py",
    "ops/core/test_build.py": "csrc/test_cache.py",
    "ops/core/test_self_check.py": "ops/test_self_check.py",
    "runner/executor/test_graphs.py": "runner/test_graphs.py",
    "runner/memory/test_caches.py": "runner/test_caches.py",
    "runner/memory/test_footprint.py": "memory/test_footprint.py",
    "runner/memory/test_plan.py": "memory/test_plan.py",
    "runner/sampling/test_sampler.py": "runner/test_sampler.py",
    "runner/scheduler/test_reuse.py": "runner/test_reuse.py",
    "runner/scheduler/test_scheduler.py": "runner/test_scheduler.py",
    "runner/spec/test_speculation.py": "runner/test_speculation.py",
    "server/api/test_chat.py": "server/test_chat.py",
    "server/api/test_completions.py": "server/test_completions.py",
    "weights/test_checkpoint.py": "test_checkpoint.py",
    "weights/test_safetensors.py": "test_tensor_files.py",
}
# This maps an op's name to the name that it had. Ops' names are in tests' ids too.
OPS = {"global_argmax": "elect", "local_argmax": "nominate", "select_experts": "route"}
# This maps a former file of a target to the file that took its place.
TARGET_FILES = {"spec_worker.py": "decode_drafter.py"}
_PARAMETERS = OPS | {"DecodeDrafter": "SpecWorker"}


@functools.cache
def former_id(node_id: str) -> str:
    path, separator, test = node_id.partition("::")
    if former := FILES.get(path.removeprefix("tests/")):
        path = f"tests/{former}"
    return path + separator + re.sub(r"\w+", lambda word: _PARAMETERS.get(word[0], word[0]), test)
