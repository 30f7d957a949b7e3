"""An ordinary script, which `test_mpi.py` runs under mpiexec: `mpi_script.py JOB.json OUT.pt`."""

import json
import os
import sys
from pathlib import Path

from kimi_k3_vl.cli.imports import without_collection

with without_collection():
    import torch

    from kimi_k3_vl import LLM, SamplingParams
    from kimi_k3_vl.layers.model import KimiK3

job = json.loads(Path(sys.argv[1]).read_text())
if int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]) == job["failing_rank"]:
    KimiK3.forward = lambda *_: 1 / 0

params = SamplingParams(max_tokens=3, ignore_eos=True, return_generation_logits=True)
text, pictured = job["prompts"]
images = {"image": list(map(Path, job["images"]))}
prompts = [text, {"prompt_token_ids": pictured, "multi_modal_data": images}]
results = []
for options in job["engines"]:
    llm = LLM(job["model"], **options)
    replies = [result.outputs[0] for result in llm.generate(prompts, params)]
    cycles = sum(reply.acceptance.cycles for reply in replies if reply.acceptance)
    results.append((llm.engine.worker.name, cycles, [reply.generation_logits for reply in replies]))
    if options is not job["engines"][-1]:  # scripts often leave their last engine open
        llm.shutdown()
torch.save(results, sys.argv[2])
print("the script has ended")
