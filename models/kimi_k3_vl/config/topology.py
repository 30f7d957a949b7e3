"""What it costs when a tensor-parallel group spans nodes."""

from kimi_k3_vl.config.deployment import Deployment

# Published all-reduces of a decode step's size between two Hopper nodes take this many
# microseconds, at the least and at the median.
NETWORK_EXCHANGE_US = 27, 42
# GB200 and GB300 have this many GPUs in a node, and their NVLink domain is the whole rack.
_NVL72_NODE = 4


def network_cost(deployment: Deployment, gpus_per_node: int | None) -> str | None:
    """It is None if every exchange stays on NVLink, or if the size of a node is unknown."""
    config, mapping = deployment.config, deployment.mapping
    if not gpus_per_node or (deployment.arch != "sm_90" and gpus_per_node == _NVL72_NODE):
        return None
    # Ranks fill the nodes in order, so a later stage may straddle two even if the first does not.
    firsts = range(0, mapping.world_size, mapping.tp_size)
    if all(first % gpus_per_node + mapping.tp_size <= gpus_per_node for first in firsts):
        return None
    # A layer sums twice, MLA gathers its latents, the experts add two, and the logits one.
    experts = max(0, config.num_layers - config.dense_layers)
    exchanges = 2 * config.num_layers + config.is_kda.count(False) + 2 * experts + 1
    # A sharded cache adds a gather of the queries and a scatter of the results to each MLA layer.
    if gpus_per_node % mapping.dcp_size:
        exchanges += 2 * config.is_kda.count(False)
    least, most = (exchanges * each / 1000 for each in NETWORK_EXCHANGE_US)
    return (
        f"a tensor-parallel group of {mapping.tp_size} spans nodes of {gpus_per_node} GPUs, so a "
        f"decode step crosses the network {exchanges} times, which adds about {least:.1f} to "
        f"{most:.1f} ms at published latencies"
    )
