"""`kimi-k3 bench ops`: the call sites that it finds, and the bytes that it charges them."""

from kimi_k3_vl import routing
from kimi_k3_vl.bench.sites import record_sites
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.distributed.backends.loopback import LoopbackRank
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from kimi_k3_vl.weights.synthetic import SyntheticWeights
from tests import oracle
from tests.targets.support import CPU, Cluster

TARGET, MODEL = "tp16_moetp16ep1", oracle.HERE / "heads128"


def test_a_site_holds_one_call_a_layer_and_is_charged_only_the_entries_that_it_reads():
    config = ModelConfig.load(MODEL)  # two layers of each kind, with two heads a rank
    deployment = Deployment(config, routing.target_mapping(TARGET), "cpu")
    cluster = Cluster(deployment, SyntheticWeights(config), ranks=LoopbackRank(16, CPU))
    cluster.step(SchedulerOutput([ScheduledRequest([1] * 20, 0, 1, [1])], []))
    sites = record_sites(
        cluster.models[0].project.tilings,
        lambda: cluster.step(SchedulerOutput([], [ScheduledRequest([2], 20, 1, [1])])),
    )
    counts = [len(sites[name]) for name in ("kda_in", "attention_out", "head", "attn_res")]
    assert counts == [2, 4, 1, 8]
    hidden, width = config.hidden_size, 2 * 128
    assert sites["attention_out"][0].moved == 2 * (width + hidden * width + 16 * hidden)
    assert sites["embed_norm"][0].moved == 4 + 2 * 4 * hidden
    assert 0 < sites["kda_decode"][0].moved - 2 * 4 * width * 128 < 100_000
    assert 0 < sites["mla_decode"][0].moved - 2 * (21 * 576 + width * 512) < 4096
    for call, *_ in sites.values():  # Each can be repeated, though the step emptied its inbox.
        call.op.reference(**call.arguments)
