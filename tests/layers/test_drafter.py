"""The drafter against its authors' code: three cycles of each case in `tests/oracle/drafters`."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.distributed.backends.in_process import InProcessRanks
from kimi_k3_vl.layers.drafter import Drafter
from kimi_k3_vl.ops.comm.lamport import share_of
from kimi_k3_vl.ops.spec.accept import accept
from kimi_k3_vl.ops.spec.draft_paging import DraftCache, DraftRows
from kimi_k3_vl.targets.tp16_moetp4ep4.decode_drafter import DecodeDrafter
from kimi_k3_vl.weights.drafter import open_drafter
from kimi_k3_vl.weights.safetensors import CheckpointError
from kimi_k3_vl.weights.shard import pad_to
from tests.oracle import drafters

each_case = pytest.mark.parametrize("case", drafters.CASES)
FP32_LIMIT = 2e-4  # absolute
BF16_LIMITS = {"context": 0.015, "hidden": 0.08, "logits": 0.08}  # relative
BF16_NEAR_TIE = 0.3


def run_rank(drafter_class, case, comm, device, dtype):
    """What one rank computes in each cycle. Logits are its share, as the argmax is given them."""
    want = {name: x.to(device) for name, x in drafters.expected(case).items()}
    config = DrafterConfig.load(drafters.checkpoint(case), len(want["cycle0.draft_tokens"]))
    share = share_of(config.vocab_size, comm.size)

    def mine(x, axis):
        return pad_to(x, share * comm.size, axis).narrow(axis, comm.rank * share, share)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    class Watched(drafter_class):
        def context(self, *arguments):
            got["context"] = super().context(*arguments)
            return got["context"]

        def block(self, *arguments):
            got["hidden"] = super().block(*arguments)
            return got["hidden"]

        def argmax(self, logits, bias=None, *arguments):
            got["base_logits"].append(logits)
            got["logits"].append(logits if bias is None else logits + bias)
            return super().argmax(logits, bias, *arguments)

    embedding, head = want["embed_tokens"].to(dtype), mine(want["lm_head"], 0).to(dtype)
    drafter = Watched(config, open_drafter(config, None), comm, embedding, head, 1)
    page = len(config.windows), config.local_heads(comm.size)[1], 2, 64, config.head_dim
    pages = head.new_full((3, *page), torch.nan)
    cache, table, length, cycles = DraftCache(pages, 2), ints([4, 2]), 0, []
    for cycle in (f"cycle{index}" for index in range(3)):
        got, features = {"logits": [], "base_logits": []}, want[f"{cycle}.aux"].to(dtype)
        batch = Batch(None, (len(features),), () if length else (0,), None, table, None)
        drafter.write_context_kv(features, batch, cache, ints(length))
        length += int(want[f"{cycle}.keep"])
        assert length == want[f"{cycle}.anchor_position"]
        anchor = ints(int(want[f"{cycle}.anchor"]))
        got["ids"] = drafter.draft(anchor, cache, DraftRows(table, ints(length)))
        got["kv"] = pages[cache.places(table[0], length - 2, length)]
        got["context"] = got["context"][: want[f"{cycle}.keep"]]
        for name in ("logits", "base_logits"):
            got[name] = torch.cat(got[name])[config.first_slot :]
        judged = mine(want[f"{cycle}.target_logits"], 1).float().contiguous()
        chosen = drafter_class.argmax(drafter, judged, turn=config.drafts).ids
        ids = torch.cat([anchor, want[f"{cycle}.draft_tokens"].int()])
        got["verdict"] = accept(ids[None], chosen[None], ints(length))
        cycles.append(got)
    return cycles


def check(drafter_class, case, size, device, dtype, peer_memory=True):
    ranks = InProcessRanks(size, device, peer_memory).run(
        lambda comm: run_rank(drafter_class, case, comm, device, dtype)
    )
    for index, results in enumerate(zip(*ranks, strict=True)):
        results = [{name: x.cpu() for name, x in got.items()} for got in results]
        want = {
            name.partition(".")[2]: x
            for name, x in drafters.expected(case).items()
            if name.startswith(f"cycle{index}.")
        }
        first, drafts = results[0], want["draft_tokens"]
        for name in ("ids", "verdict", "hidden", "context"):
            assert all(torch.equal(got[name], first[name]) for got in results), name
        kept = int(want["num_accepted"]) + 1
        assert first["verdict"][:, 0].tolist() == [
            want["next_anchor"],
            len(drafts) + 1 - kept,
            kept,
        ]

        # In bf16 a near tie may go the other way, and a Markov head's later rows then differ.
        ours = first["ids"][0, 1:]
        wrong = (ours != drafts).nonzero()[:, 0].tolist()
        rows = wrong[0] + 1 if wrong and "base_logits" in want else len(drafts)
        gaps = want["logits"].amax(1) - want["logits"].gather(1, ours[:, None].long())[:, 0]
        assert gaps[:rows].max() <= (0 if dtype == torch.float32 else BF16_NEAR_TIE)

        def whole(name, results=results, want=want):
            return torch.cat([got[name] for got in results], 1)[:, : want["logits"].shape[1]]

        kv = torch.cat([got["kv"] for got in results], 2).transpose(0, 1)
        copies = kv.shape[2] // want["context_k"].shape[2]
        pairs = [
            ("context", first["context"], want["context"]),
            ("context", kv[..., 0, :], want["context_k"].repeat_interleave(copies, 2)),
            ("context", kv[..., 1, :], want["context_v"].repeat_interleave(copies, 2)),
            ("hidden", first["hidden"], want["hidden"]),
            ("logits", whole("logits")[:rows], want["logits"][:rows]),
            ("logits", whole("base_logits"), want.get("base_logits", want["logits"])),
        ]
        for name, got, expected in pairs:
            if dtype == torch.float32:
                assert (got - expected).abs().max() <= FP32_LIMIT, name
            else:
                assert (got - expected).norm() <= BF16_LIMITS[name] * expected.norm(), name


@each_case
@pytest.mark.parametrize(("drafter_class", "size"), [(Drafter, 1), (DecodeDrafter, 16)])
def test_the_drafter_matches_the_oracle_in_fp32(drafter_class, size, case):
    check(drafter_class, case, size, torch.device("cpu"), torch.float32)


def test_the_drafter_matches_the_oracle_in_bf16_without_peer_memory():
    check(DecodeDrafter, "dspark", 2, torch.device("cpu"), torch.bfloat16, peer_memory=False)


@pytest.mark.gpu
@each_case
@pytest.mark.parametrize(("drafter_class", "size"), [(Drafter, 1), (DecodeDrafter, 16)])
def test_the_drafter_matches_the_oracle_on_one_gpu(drafter_class, size, case):
    check(drafter_class, case, size, torch.device("cuda", 0), torch.bfloat16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fc.weight": None}, "missing tensors: fc.weight"),
        ({"d2t": torch.zeros(4)}, "unknown tensors: d2t"),
        ({"norm.weight": torch.zeros(4).bfloat16()}, r"norm.weight is BF16 \[4\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(changes, message, tmp_path):
    source = drafters.checkpoint("dflash")
    tensors = load_file(source / "model.safetensors") | changes
    save_file({k: x for k, x in tensors.items() if x is not None}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((source / "config.json").read_bytes())
    with pytest.raises(CheckpointError, match=f"the drafter in .*{message}"):
        open_drafter(DrafterConfig.load(tmp_path), None)
