import pytest
import torch

from kimi_k3_vl.distributed.backends.in_process import InProcessRanks

CPU = torch.device("cpu")


def test_a_bf16_sum_is_rounded_once_and_each_rank_owns_its_result():
    def work(comm):
        total = comm.all_reduce(torch.tensor([1.0 if comm.rank else 256.0], dtype=torch.bfloat16))
        seen = float(total)
        total.zero_()
        return seen

    assert InProcessRanks(5, CPU).run(work) == [260] * 5


def test_all_gather_stacks_in_rank_order():
    results = InProcessRanks(3, CPU).run(lambda comm: comm.all_gather(torch.tensor([comm.rank])))
    assert [result.tolist() for result in results] == [[[0], [1], [2]]] * 3


def test_every_push_has_arrived_after_a_hand_over():
    def work(comm):
        inbox = torch.zeros(1, comm.size, 1)
        for peer, outbox in enumerate(comm.connect(inbox)):
            outbox.fill_(10 * comm.rank + peer)
        comm.yield_rank()
        return inbox.flatten().tolist()

    assert InProcessRanks(3, CPU).run(work) == [[0, 10, 20], [1, 11, 21], [2, 12, 22]]


def test_an_exception_names_its_rank_and_unwinds_the_others():
    unwound = []

    def work(comm):
        try:
            comm.yield_rank()
            if comm.rank == 1:
                raise KeyError("lost")
            comm.yield_rank()
        finally:
            unwound.append(comm.rank)

    with pytest.raises(KeyError, match="raised on rank 1"):
        InProcessRanks(3, CPU).run(work)
    assert sorted(unwound) == [0, 1, 2]


@pytest.mark.parametrize(
    ("other", "message"),
    [(lambda comm: comm.all_gather(torch.ones(2)), "all_gather of"), (lambda comm: 0, "the end")],
)
def test_ranks_that_make_different_calls_are_an_error(other, message):
    with pytest.raises(RuntimeError, match=f"rank 0 has reached yield_rank, but rank 1 {message}"):
        InProcessRanks(2, CPU).run(lambda comm: other(comm) if comm.rank else comm.yield_rank())
