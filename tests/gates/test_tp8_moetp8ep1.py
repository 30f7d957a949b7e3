import pytest

from tests.gates import accuracy, gate

TARGET = "tp8_moetp8ep1"
pytestmark = pytest.mark.gate


@pytest.mark.parametrize("case", ["tiny", "heads128"])
def test_tp8_moetp8ep1_matches_the_oracle_in_fp32(case, tmp_path):
    gate.check(TARGET, case, "float32", tmp_path)


@pytest.mark.gpu
def test_tp8_moetp8ep1_matches_the_oracle_on_one_gpu(tmp_path):
    gate.check(TARGET, "heads128", "bfloat16", tmp_path)


def test_tp8_moetp8ep1_answers_the_demo_tasks(tmp_path):
    accuracy.check_briefly(TARGET, tmp_path)


@pytest.mark.gpu
def test_tp8_moetp8ep1_scores_on_the_demo_tasks_on_one_gpu(tmp_path, capsys):
    with capsys.disabled():
        accuracy.check_fully(TARGET, tmp_path)


@pytest.mark.multi_gpu(8)
def test_tp8_moetp8ep1_matches_the_oracle_with_a_gpu_for_each_rank(tmp_path):
    gate.check(TARGET, "heads128", "bfloat16", tmp_path, mpi=True)
