"""What the tests of the cache's formats share."""

import functools
from unittest import mock

from kimi_k3_vl.config.deployment import Mapping
from kimi_k3_vl.layers import model
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from tests import oracle
from tests.layers.plain_mla import plain_mla, rounded_to_e4m3
from tests.runner import support
from tests.targets.support import Cluster

FP8 = {"kv_cache_config": {"dtype": "fp8"}}
# Two computations in fp32 put a few values on either side of a tie, and those differ by a step.
FP8_LIMIT = 2e-3


@functools.cache
def logits_with_rounded_latents(case, name):
    """At each position of an oracle's prompt and reply, with plain attention in place of MLA."""

    def plain(shard, name, comm):
        attend = plain_mla(shard, name, rounded_to_e4m3)
        return lambda x, *_, out: out.copy_(attend(x))

    with mock.patch.object(model, "Mla", plain):
        cluster = Cluster.of_oracle(case, Mapping(), mode="off")
    ids = support.prompt_ids(case, name) + oracle.expected(case)[f"{name}.greedy_ids"].tolist()
    _, outputs = cluster.forward(SchedulerOutput([ScheduledRequest(ids, 0, 1, [1, 2, 3])], []))
    return outputs[0].head.shard(outputs[0].hidden)
