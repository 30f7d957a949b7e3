"""Whatever a drafter proposes, the output and all state are those of plain decoding."""

import itertools
import math
from collections import Counter

import pytest
import torch

from kimi_k3_vl import SamplingParams
from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.errors import ConfigError, GenerationError
from kimi_k3_vl.ops.spec.accept import accept
from kimi_k3_vl.runner.sampling.sampler import draw_ahead, draws_ahead
from kimi_k3_vl.runner.scheduler.output import SamplingMode, SchedulerOutput
from tests import oracle
from tests.oracle import drafters
from tests.runner import support
from tests.runner.support import assert_continues_as_the_oracle, fp32_llm, greedy, prompt_ids

SHORT, LONG = prompt_ids("tiny", "short"), prompt_ids("tiny", "long")
GREEDY = oracle.expected("tiny")["short.greedy_ids"].tolist()
LONG_GREEDY = oracle.expected("tiny")["long.greedy_ids"].tolist()


@pytest.fixture
def speculating(tmp_path):
    """Starts an engine with an untrained drafter, on memory full of NaN."""

    def start(case="dspark", drafting=(), **options):
        drafter = drafters.fitted(case, oracle.HERE / "tiny", tmp_path) | dict(drafting)
        llm = fp32_llm(speculative_config=drafter, **options)
        support.fill_with_nan(llm.engine.worker)
        return llm

    return start


@pytest.fixture
def script(monkeypatch):
    return support.script_drafts(monkeypatch, 512)


def reply(llm, prompt=SHORT, **params):
    return llm.generate(prompt, SamplingParams(**{"ignore_eos": True} | params)).outputs[0]


@pytest.mark.parametrize("case", drafters.CASES)
def test_an_untrained_drafter_changes_no_token(speculating, case):
    with speculating(case, tensor_parallel_size=2) as llm:
        output = reply(llm, max_tokens=6)
    assert output.token_ids == GREEDY[:6]
    assert output.acceptance.cycles == 5


def test_the_target_gives_the_oracles_tokens_and_logits_in_narrow_and_wide_cycles(
    speculating, script
):
    support.write_script(script, SHORT + GREEDY, wrong={15})
    with speculating(**support.target_options("tp16_moetp4ep4")) as llm:
        assert type(llm.engine.worker.last.spec_decoder.drafters[0]).__name__ == "DecodeDrafter"
        alone = reply(llm, max_tokens=12)
        first, second = llm.generate([SHORT, SHORT + GREEDY[:4]], greedy(9))
    assert (alone.token_ids, alone.acceptance.cycles) == (GREEDY[:12], 2)
    assert_continues_as_the_oracle(first.outputs[0], "tiny", "short")
    assert second.outputs[0].token_ids == GREEDY[4:13]


def held(engine, seq):
    """All that the caches hold for a request: a list of [rows, values]."""
    caches, length, parts = engine.worker.last.caches[0], seq.committed, []
    for cache in caches:
        if isinstance(cache, KdaCache):
            parts += [cache.state[seq.slot].flatten(1), cache.conv[seq.slot].T]
        else:
            pages = (
                torch.tensor(seq.pages) * engine.worker.last.spec.page_stride + cache.page_offset
            )
            parts.append(cache.pages[pages].flatten(0, 1)[:length])
    parts.append(caches.draft.pages[seq.pages].movedim(4, 1).flatten(0, 1)[:length].flatten(1))
    return [part.clone() for part in parts]


def test_after_every_count_of_accepted_drafts_all_state_is_that_of_plain_decoding(
    speculating, script, monkeypatch
):
    def run(prompts, drafts_in):
        """Yields each running request after each step."""
        make_room, requests = scheduler._make_room_for_drafts, []
        for prompt in prompts:
            requests += engine.prepare(prompt, greedy(72 - len(prompt)))
            engine.add(requests[-1])
        for step in itertools.takewhile(lambda _: not scheduler.idle, itertools.count()):
            with monkeypatch.context() as patch:
                allowed = make_room if drafts_in(step + 1) else lambda seqs: False
                patch.setattr(scheduler, "_make_room_for_drafts", allowed)
                counts = Counter(request for request, _ in engine.step())
            for request, seq in scheduler.running.items():
                yield request, seq, counts[request] if drafts_in(step) and step else None

    with speculating(
        drafting={"acceptance_length_threshold": 0}, disable_overlap_scheduler=True
    ) as llm:
        engine, scheduler, plain = llm.engine, llm.engine.scheduler, {}
        for request, seq, _ in run([SHORT], lambda step: False):
            tokens, plain[seq.committed] = request.tokens, held(engine, seq)
        assert tokens[12:28] == GREEDY
        wrong = itertools.accumulate([3, 1, 7, 2, 9, 4, 1, 6, 5, 12, 3, 5], initial=12)
        support.write_script(script, tokens, set(wrong))
        support.fill_with_nan(engine.worker)
        seen = set()
        for request, seq, count in run([tokens[:n] for n in (12, 13, 27)], lambda n: n % 6 != 5):
            assert request.tokens == tokens[: len(request.tokens)]
            for got, want in zip(held(engine, seq), plain[seq.committed], strict=True):
                oracle.assert_rows_within(got, want, oracle.FP32_LIMIT)
            seen.add(count)
    assert seen == {None, *range(1, 9)}


SETTINGS = [
    {},
    {"temperature": 1.5, "logprobs": 2},
    {"temperature": 1, "top_k": 20, "top_p": 0.9},
    {"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 1},
    {"temperature": 1, "logit_bias": {482: 100}, "min_tokens": 6, "ignore_eos": False},
]


def test_every_kind_of_sampling_gives_plain_decodings_tokens_in_padded_graphs(speculating, script):
    settings = [each | {"max_tokens": 14, "seed": 5} for each in SETTINGS]
    with fp32_llm() as llm:
        wanted = [reply(llm, **each) for each in settings]
    with speculating("dflash") as llm:
        worker = llm.engine.worker
        for mode in SamplingMode:
            support.fake_graph(worker, SchedulerOutput([], [], width=8, mode=mode).padded(2))
        for each, want in zip(settings, wanted, strict=True):
            support.write_script(script, SHORT + want.token_ids, wrong={16})
            got = reply(llm, **each)
            assert got.token_ids == want.token_ids
            assert got.acceptance.length >= 3
            for ours, theirs in zip(got.logprobs or (), want.logprobs or (), strict=True):
                assert ours.top == pytest.approx(theirs.top, abs=1e-4)
        assert worker.steps["graph_cycle"] and not worker.steps["decode_cycle"]
        together = [SamplingParams(ignore_eos=True, **each) for each in settings[:3]]
        results = llm.generate([SHORT] * 3, together)
    assert [r.outputs[0].token_ids for r in results] == [want.token_ids for want in wanted[:3]]


def test_sampled_cycles_keep_the_targets_distribution():
    """The target is a Markov chain, and the drafts are tokens 0 and 1."""
    chain = torch.tensor([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3], [0.4, 0.4, 0.2]])
    requests = [support.make_request([2], temperature=1, seed=seed) for seed in range(6000)]
    while pending := [request for request in requests if request.num_generated < 3]:
        ids = torch.tensor([[request.tokens[-1], 0, 1] for request in pending])
        starts = torch.tensor([len(request.tokens) - 1 for request in pending])
        draws = torch.tensor([draws_ahead(r, len(r.tokens) + 2) for r in pending]).double()
        chosen = draw_ahead(chain.log()[ids.flatten()], draws, starts).tokens.view(-1, 3)
        kept = accept(ids, chosen, starts)[2]
        assert set(kept.tolist()) == {1, 2, 3}
        for request, tokens, count in zip(pending, chosen.tolist(), kept.tolist(), strict=True):
            request.tokens += tokens[:count]
    counts, chi_square = Counter(tuple(request.tokens[:4]) for request in requests), 0
    for path in itertools.product([2], *[range(3)] * 3):
        expected = len(requests) * math.prod(chain[step] for step in itertools.pairwise(path))
        chi_square += (counts[path] - expected) ** 2 / expected
    assert chi_square < 54  # which 26 degrees of freedom pass once in 1,000


def test_nothing_after_an_end_inside_a_block_is_returned_or_counted(speculating, script):
    support.write_script(script, SHORT + GREEDY)
    with speculating(max_seq_len=27) as llm:
        for params, reason in (
            ({"stop_token_ids": [GREEDY[3]]}, "stop"),
            ({"max_tokens": 4}, "length"),
        ):
            output = reply(llm, **params)
            assert (output.token_ids, output.finish_reason) == (GREEDY[:4], reason)
            assert (output.acceptance.cycles, output.acceptance.accepted) == (1, 2)
        (request,) = llm.engine.prepare(SHORT, greedy(4))
        request.constraint = support.Script(GREEDY)
        llm.run([request])
        assert request.constraint.tokens == GREEDY[4:]
        assert reply(llm, max_tokens=None).token_ids == GREEDY[:15]
        support.assert_all_free(llm.engine.scheduler, llm.engine.capacity)


def test_drafts_follow_chunked_prompts_with_images(speculating, script):
    want = oracle.expected("tiny")
    expanded = want["image.expanded_ids"].tolist()
    support.write_script(script, expanded + want["image.greedy_ids"].tolist())
    images = {"image": sorted((oracle.HERE / "tiny").glob("image*.png"))}
    prompt = {"prompt_token_ids": prompt_ids("tiny", "image"), "multi_modal_data": images}
    with speculating(max_num_tokens=13) as llm:
        output = llm.generate(prompt, greedy(16)).outputs[0]
        pages = llm.engine.worker.last.caches[0].draft.pages
        assert pages[1:].movedim(4, 1).flatten(0, 1)[: len(expanded)].isfinite().all()
    assert_continues_as_the_oracle(output, "tiny", "image")
    assert output.acceptance.cycles == 2


def test_a_preempted_request_continues_as_if_undisturbed(speculating, script):
    support.write_script(script, LONG + LONG_GREEDY, wrong={153, 155, 156, 158})
    with speculating(kv_cache_config={"max_tokens": 256}) as llm:
        _, result = llm.generate([LONG[:52], LONG], [greedy(16), greedy(16)])
    assert llm.engine.scheduler.preemptions == 1
    assert result.outputs[0].acceptance.accepted
    assert_continues_as_the_oracle(result.outputs[0], "tiny", "long")


def test_a_reply_that_was_drafted_across_a_page_is_reused_with_the_drafters_rows(
    speculating, script
):
    support.write_script(script, LONG + LONG_GREEDY)
    rows = {}
    for reuse in (False, True):
        with speculating(kv_cache_config={"enable_block_reuse": reuse, "max_tokens": 2048}) as llm:
            engine = llm.engine
            if reuse:
                (request,) = engine.prepare(LONG[:123], greedy(9))
                request.constraint = support.Script(LONG[123:])
                llm.run([request])
                assert request.acceptance.cycles == 2
            plans = support.record_plans(engine)
            result = llm.generate(LONG, greedy(9))
            rows[reuse] = engine.worker.last.caches[0].draft.pages[plans[0].rows[0].pages[:2]]
        assert result.cached_tokens == 128 * reuse
        assert_continues_as_the_oracle(result.outputs[0], "tiny", "long")
    oracle.assert_rows_within(rows[True], rows[False], oracle.FP32_LIMIT)


def test_a_request_whose_drafts_are_useless_goes_on_without_them(speculating):
    with speculating() as llm:
        output = reply(llm, max_tokens=24)
        steps = llm.engine.worker.steps
    assert output.token_ids[:16] == GREEDY
    assert (steps["decode_cycle"], steps["decode"]) == (18, 5)  # Two were already under way.


def test_a_request_that_turns_nan_in_a_cycle_fails_alone(speculating, script):
    support.write_script(script, SHORT + GREEDY)
    with speculating() as llm:
        engine = llm.engine
        params = SamplingParams(max_tokens=12, ignore_eos=True)
        sick, sound = (engine.prepare(SHORT, params)[0] for _ in range(2))
        engine.add(sick), engine.add(sound), engine.step()
        next(support.request_memory(engine.worker))[engine.scheduler.running[sick].slot - 1] = (
            torch.nan
        )
        results = [result for _ in range(4) for result in engine.step()]
        _, error = (result for request, result in results if request is sick)
        assert isinstance(error, GenerationError) and "not finite" in str(error)
        assert sound.tokens == SHORT + GREEDY[:12]
        support.assert_all_free(engine.scheduler, engine.capacity)


@pytest.mark.parametrize(
    ("drafting", "options", "message"),
    [
        ({"decoding_type": "DFlash"}, {}, "decoding_type is DFlash, but .* is a DSpark drafter"),
        ({"speculative_model": "demo-dspark"}, {}, "vocab_size of 768, but the model's is 512"),
        ({"speculative_model": "absent"}, {}, "absent/config.json"),
        ({"max_draft_len": 8}, {}, r"set max_draft_len \(8\) to at most 7"),
        ({}, {"max_num_tokens": 7}, "max_num_tokens must be at least 8"),
        ({}, {"tensor_parallel_size": 3}, "the drafter's num_attention_heads is 16"),
    ],
)
def test_speculation_that_cannot_run_is_refused(speculating, drafting, options, message):
    with pytest.raises(ConfigError, match=message):
        speculating(drafting=drafting, **options)
