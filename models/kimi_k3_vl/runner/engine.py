"""Rank 0's loop body: take requests, schedule a step, run it, sample, and stop what is done."""

import atexit
import logging
import operator
import random
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from kimi_k3_vl.chat.album import Album
from kimi_k3_vl.chat.parser import ReplyParser
from kimi_k3_vl.config import ConfigError, read_json
from kimi_k3_vl.deployment import TOKENS_PER_PAGE
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.options import Options
from kimi_k3_vl.runner.images import ImageIntake, image_rows
from kimi_k3_vl.runner.launch import join_world, make_setup, start_worker
from kimi_k3_vl.runner.request import GenerationError, Request, SamplingParams, Token
from kimi_k3_vl.runner.sampler import sample
from kimi_k3_vl.runner.scheduler import Scheduler
from kimi_k3_vl.runner.text import TextStream
from kimi_k3_vl.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Engine:
    """One thread at a time may call `add`, `abort` and `step`. Any thread may call `prepare`."""

    def __init__(self, model: str | Path, options: Options) -> None:
        world = join_world()
        self.directory, self.options = Path(model).expanduser(), options
        setup = make_setup(self.directory, options)
        self.config = setup.deployment.config
        self.tokenizer = Tokenizer.load(options.tokenizer or self.directory)
        if options.tokenizer and not self.tokenizer:
            raise ConfigError(f"option tokenizer is {options.tokenizer}: it has no tiktoken.model")
        self.eos_ids = self._read_eos_ids()
        self.images = ImageIntake(self.directory, self.config, options)
        logger.info("loading %s", self.directory)
        self.worker = start_worker(setup)
        self.limits = self.worker.limits
        self.scheduler = Scheduler(self.limits, options.enable_chunked_prefill)
        self._closed = self._broken = False
        if world:
            atexit.register(self.close)  # or the other ranks would wait for ever
        self._log_summary(setup.deployment.arch, setup.deployment.dtype)

    def prepare(
        self,
        prompt: str | Iterable[int],
        params: SamplingParams,
        album: Album | None = None,
        param: str = "prompt",
    ) -> list[Request]:
        """Checks a prompt and makes its `params.n` requests, which are not yet queued.

        The prompt has one placeholder for each image of `album`. Errors call it `param`.
        """
        tokens = self._prompt_ids(prompt, album.num_tokens - len(album) if album else 0, param)
        self._check_ids(params.stop_token_ids, "stop_token_ids")
        self._check_ids(params.logit_bias, "logit_bias")
        if params.stop and not self.tokenizer:
            raise RequestError("the checkpoint has no tokenizer: use stop_token_ids", "stop")
        longest = self.limits.max_seq_len
        max_tokens = params.max_tokens or longest
        if params.min_tokens > max_tokens:
            raise RequestError(f"min_tokens must be at most {max_tokens}", "min_tokens")
        end_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.eos_ids)
        tokens, images = self.images.place(tokens, album, param) if album else (tokens, [])
        return [
            Request(
                tokens=list(tokens),
                prompt_len=len(tokens),
                max_len=min(len(tokens) + max_tokens, longest),
                params=params,
                end_ids=end_ids,
                rng=random.Random(None if params.seed is None else f"{params.seed}/{choice}"),
                text=TextStream(self.tokenizer, params) if self.tokenizer else None,
                images=images,
            )
            for choice in range(params.n)
        ]

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        self.scheduler.remove(request)
        request.images = ()  # the caller may keep the request for long

    def step(self) -> list[tuple[Request, Token | GenerationError]]:
        """A request is gone after its error, or after a token that has a finish reason."""
        if self._closed or self._broken:
            state = "has been shut down" if self._closed else "failed in an earlier step"
            raise GenerationError(f"the engine {state}")
        if self.scheduler.idle:
            return []
        self._broken = True  # a step that is cut short leaves the ranks' exchanges out of step
        plan, ready = self.scheduler.schedule()
        contexts = [(row, self.scheduler.owner(row)) for row in plan.contexts]
        images, failures = image_rows(contexts, self.worker.encode_image)
        logits = self.worker.run(replace(plan, images=images))
        self._broken = False
        ready = {row: request for row, request in ready.items() if request not in failures}
        if len(ready) < len(logits):
            logits = logits[list(ready)]
        requests, results = list(ready.values()), []
        sampled = zip(requests, sample(logits, requests), strict=True)
        for request, result in (*sampled, *failures.items()):
            if isinstance(result, Token):
                result = _append(request, result)
            if not isinstance(result, Token) or result.finish_reason:
                self.abort(request)
            results.append((request, result))
        return results

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            atexit.unregister(self.close)
            self.worker.close()

    def _prompt_ids(self, prompt: str | Iterable[int], growth: int, param: str) -> list[int]:
        """`growth` is how many tokens the prompt gains when its images are expanded."""
        most = self.limits.max_seq_len - 1
        rule = f"max_seq_len is {most + 1}, and the reply needs at least one"
        if not self.options.enable_chunked_prefill and self.limits.max_num_tokens < most:
            most = self.limits.max_num_tokens
            rule = f"max_num_tokens is {most}, and enable_chunked_prefill is off"
        if not isinstance(prompt, str):
            tokens = self._check_ids(prompt, param)
        elif not self.tokenizer:
            raise RequestError("the checkpoint has no tokenizer: send token ids", "prompt")
        elif len(prompt) > most * self.tokenizer.longest_token:
            raise RequestError(f"the prompt has more than {most} tokens, but {rule}", "prompt")
        else:
            tokens = self._check_ids(self.tokenizer.encode(prompt), "prompt")
        if not tokens:
            raise RequestError("the prompt is empty", "prompt")
        if (length := len(tokens) + growth) > most:
            raise RequestError(f"the prompt has {length} tokens, but {rule}", param)
        return tokens

    def _check_ids(self, values: Iterable[int], param: str) -> list[int]:
        try:
            ids = list(map(operator.index, values))
        except TypeError as error:
            raise RequestError(f"{param} must hold token ids: {error}", param) from None
        size = self.config.vocab_size
        for token in ids:
            if not 0 <= token < size:
                raise RequestError(f"{param} has token id {token}, outside 0 to {size - 1}", param)
        return ids

    def _read_eos_ids(self) -> frozenset[int]:
        """The configs and the tokenizer name different ends, and each of them counts."""
        path = self.directory / "generation_config.json"
        listed = read_json(path).get("eos_token_id") if path.exists() else None
        ids = [*self.config.eos_token_ids, *(listed if isinstance(listed, list) else [listed])]
        ids += self.tokenizer.eos_ids if self.tokenizer else ()
        return frozenset(t for t in ids if isinstance(t, int) and 0 <= t < self.config.vocab_size)

    def _log_summary(self, arch: str, dtype: str) -> None:
        ranks, limits = self.worker.ranks, self.limits
        device, ops = "cpu", "torch references"
        if arch != "cpu":
            device = f"{ranks.device} ({torch.cuda.get_device_name(ranks.device)}, {arch})"
            sizes = self.worker.graphs.sizes
            ops = f"kernels, in CUDA graphs at batch sizes {sizes}" if sizes else "kernels"
        logger.info(
            "target %s on %s in %s, %s, running %s",
            *(self.worker.name, device, dtype, ranks.description, ops),
        )
        logger.info(
            "cache of %d tokens; max_seq_len %d, max_batch_size %d, max_num_tokens %d",
            *(limits.pages * TOKENS_PER_PAGE, limits.max_seq_len),
            *(limits.slots, limits.max_num_tokens),
        )
        if not self.tokenizer:
            logger.info("the checkpoint has no tokenizer: prompts and replies are token ids")


def _append(request: Request, token: Token) -> Token:
    """Adds a token to its request, and returns it with its text and its finish reason."""
    request.tokens.append(token.id)
    params, stream = request.params, request.text
    if token.id in request.end_ids:
        named = token.id in params.stop_token_ids
        token = replace(token, finish_reason="stop", stop_reason=token.id if named else None)
    elif len(request.tokens) >= request.max_len:
        token = replace(token, finish_reason="length")
    if request.reply:
        return _parse(request.reply, token)
    if stream is None:
        return token
    text = ""
    if token.finish_reason != "stop" or params.include_stop_str_in_output:
        text = stream.push(token.id, may_stop=request.num_generated >= params.min_tokens)
    if stream.stops.found is not None:
        return replace(token, text=text, finish_reason="stop", stop_reason=stream.stops.found)
    return replace(token, text=text + stream.flush() if token.finish_reason else text)


def _parse(reply: ReplyParser, token: Token) -> Token:
    """Adds what a token gives to a chat reply, which a stop string may end."""
    before = reply.reasoning_tokens
    deltas = reply.push(token.id) if token.stop_reason is None else []
    if token.finish_reason or reply.stopped:
        deltas += reply.finish()
        token = replace(token, finish_reason=reply.finish_reason(token.finish_reason == "length"))
    text = "".join(delta.get("content", "") for delta in deltas)
    return replace(token, text=text, deltas=deltas, is_reasoning=reply.reasoning_tokens > before)
