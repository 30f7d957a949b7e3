import pytest

from kimi_k3_vl.config.deployment import Mapping
from tests.gates import gate


@pytest.mark.multi_gpu(4)
@pytest.mark.parametrize("strategy", ["auto", "nccl"])
def test_the_generic_model_matches_the_oracle_with_a_gpu_for_each_rank(strategy, tmp_path):
    options = {"modeling_v2": "off", "dtype": "bfloat16", "allreduce_strategy": strategy}
    mapping = Mapping(tp_size=4, moe_tp_size=2, moe_ep_size=2)
    gate.check_mapping(mapping, "heads128", options, tmp_path, mpi=True)
