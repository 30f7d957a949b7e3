"""The options of `kimi-k3 bench step`."""

import pytest

from kimi_k3_vl.bench.pipeline import options_for
from kimi_k3_vl.cli.main import main


def test_set_changes_the_cache_of_the_targets_layout():
    given = ["kv_cache_config.dtype=FP8", "decode_context_parallel_size=8"]
    options = options_for("tp8_moetp8ep1", 2, given)
    mapping = options.mapping
    assert (mapping.tp_size, mapping.pp_size, mapping.dcp_size) == (8, 2, 8)
    assert options.kv_cache_config.dtype == "fp8"


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [("max_batch_size=4", "not max_batch_size"), ("kv_cache_config.dtype=int8", "is 'int8'")],
)
def test_an_option_that_the_step_would_not_follow_is_refused(assignment, cause, capsys):
    assert main(["bench", "step", "--target", "tp8_moetp8ep1", "--set", assignment]) == 2
    assert cause in capsys.readouterr().err
