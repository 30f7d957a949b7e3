"""The stand-in's loader and executor, with all ranks in this process."""

import copy
import dataclasses
import gc
import json
from collections import Counter
from unittest import mock

import torch
from safetensors import safe_open
from tensorrt_llm import _caches, _models, _ranks, _settings

import kimi_k3_vl.trtllm.factory  # noqa: F401
from kimi_k3_vl import routing
from kimi_k3_vl.distributed import peer_memory
from kimi_k3_vl.distributed.backends.in_process import InProcessRanks
from tests import oracle
from tests.gates.gate import layout_options

MAX_REQUESTS, MAX_BLOCKS, MAX_TOKENS = 4, 3, 256
PADDING = None  # the name of a dummy request


class LazySlice:
    __slots__ = ("_bytes_read", "_name", "_slice")

    def __init__(self, shard, name, bytes_read):
        self._slice, self._name, self._bytes_read = shard.get_slice(name), name, bytes_read

    def get_shape(self):
        return self._slice.get_shape()

    def get_dtype(self):
        return self._slice.get_dtype()

    def __getitem__(self, index):
        part = self._slice[index]
        self._bytes_read[self._name] += part.nbytes
        return part


class Weights:
    """Like the host's, not a dict."""

    __slots__ = ("items",)

    def __init__(self, tensors):
        self.items = tensors.items


def read_config(case):
    return json.loads((oracle.HERE / case / "config.json").read_text())


def text_only(config):
    """What the host makes of a composite config when it leaves vision out."""
    return config["text_config"] | {"architectures": ["KimiLinearForCausalLM"]}


class Engine:
    """The constructor goes as far as the models' constructors. Options are the host's."""

    def __init__(
        self, target=routing.TARGETS[0], case="tiny", device="cpu", dtype=torch.float32,
        config=None, quant_algo="W4A16_MXFP4", kv_cache_config=None, **options,
    ):  # fmt: skip
        self.case, self.device = case, torch.device(device)
        options = layout_options(routing.target_mapping(target)) | options
        self.args = args = _settings.TorchLlmArgs(**options)
        pretrained = _settings.PretrainedConfig(config or read_config(case), dtype)
        self.registered = _models.get_registered_model_class(pretrained.architectures[0])
        self._apply_defaults(kv_cache_config or {})
        quant = _settings.QuantConfig(
            _settings.QuantAlgo[quant_algo],
            {"fp8": "FP8", "nvfp4": "NVFP4"}.get(args.kv_cache_config.dtype),
            getattr(torch, args.kv_cache_config.mamba_ssm_cache_dtype),
        )
        self.ranks = InProcessRanks(_settings.Mapping(args).world_size, self.device)

        def construct(rank):
            model_config = _settings.ModelConfig(
                copy.deepcopy(pretrained), _settings.Mapping(args, rank), quant, args.attn_backend,
                _settings.AllReduceStrategy[args.allreduce_strategy], args.speculative_config,
                args.lora_config, args.sparse_attention_config, args.disable_mm_encoder,
            )  # fmt: skip
            return self.registered(model_config)

        with mock.patch("torch.cuda.is_available", lambda: self.device.type == "cuda"):
            try:
                with _models.MetaInitMode():
                    self.models, self.meta_init = self.each_rank(construct), True
            except Exception:
                self.models, self.meta_init = self.each_rank(construct), False

    def _apply_defaults(self, given):
        self.args.kv_cache_config = _settings.KvCacheConfig(**given)
        defaults = self.registered.get_model_defaults(self.args).get("kv_cache_config", {})
        self.args.kv_cache_config = cache = _settings.KvCacheConfig(**defaults | given)
        if cache.use_kv_cache_manager_v2 == "auto":
            version = self.registered.get_preferred_kv_cache_manager_version(None)
            cache.use_kv_cache_manager_v2 = version == "V2"

    def each_rank(self, work):
        def run(comm):
            _ranks.current.set(comm)
            return work(comm.rank)

        return self.ranks.run(run)

    def open_weights(self, lazy=True):
        self.bytes_read = Counter()
        shards = [
            safe_open(path, "pt") for path in oracle.checkpoint(self.case).glob("*.safetensors")
        ]
        return {
            name: LazySlice(shard, name, self.bytes_read) if lazy else shard.get_tensor(name)
            for shard in shards
            for name in shard.keys()  # noqa: SIM118
        }

    def load(self, tensors=None, peers=True):
        """`peers` says whether the ranks can reach each other's memory."""
        dummy = self.args.load_format is _settings.LoadFormat.DUMMY
        weights = None if dummy else Weights(tensors or self.open_weights())

        def load(rank):
            model = self.models[rank].to_empty(device=self.device)
            if dummy:
                model.initialize_dummy_state(low=-1e-3, high=1e-3, seed=0)
            else:
                model.load_weights(weights)
            model.post_load_weights()
            model.post_load_weights()
            # Real ranks run side by side. These share a thread and a stream, so they take turns.
            model.target.comm.yield_rank = _ranks.current.get().yield_rank

        with mock.patch.multiple(
            peer_memory,
            available=lambda device, rank, allgather, strategy: (
                strategy != "nccl" and all(allgather(peers))
            ),
            connect=lambda inbox, rank, allgather: [box[:, rank] for box in allgather(inbox)],
        ):
            self.each_rank(load)
        self._input_ids = self._zeros(MAX_TOKENS)
        self._kv_lens, self._slots = self._zeros(MAX_REQUESTS), self._zeros(MAX_REQUESTS)
        self._offsets = self._zeros(2, MAX_REQUESTS, 2, MAX_BLOCKS)
        self.replace_managers()
        return self

    def replace_managers(self, **changes):
        """As after the run that measures memory. Ends every request, and drops every graph."""
        cache = dataclasses.replace(self.args.kv_cache_config, **changes)
        self.managers = [
            _caches.KimiK3HybridCacheManager(model.model_config, cache, self.device)
            for model in self.models
        ]
        self._cached, self._graphs, self._shared = {}, {}, {}

    def admit(self, tokens, mm_data=None):
        self.models[0].validate_request(_models.LlmRequest(tokens, mm_data))
        if mm_data:
            self.models[0].validate_multimodal_request_data(mm_data)

    def reuse(self, name, source):
        """Block reuse: a new request gets the whole pages of another, and a copy of its state."""
        self._cached[name] = self._cached[source]
        (slot, _), (snapshot, blocks) = self._place(name), self._place(source)
        self._shared[name] = blocks[: self._cached[name] // 64]
        for manager in self.managers:
            for pool in manager._conv, manager._state:
                pool[slot] = pool[snapshot]

    def _place(self, name):
        order, shared = list(self._cached).index(name), self._shared.get(name, [])
        own = range(_caches.BLOCKS - 1 - order, 0, -MAX_REQUESTS)
        return _caches.SLOTS - 1 - order, [*shared, *own[len(shared) :]]

    @torch.inference_mode()
    def step(self, contexts=None, generations=None, **extra):
        """Both map requests to their new tokens. Returns each request's logits."""
        contexts, generations = contexts or {}, generations or {}
        rows = [*contexts.items(), *((name, [token]) for name, token in generations.items())]
        size = min((size for size in self._graphs if size >= len(rows)), default=None)
        if contexts or size is None:
            logits = self._forward(self._prepare(rows, len(contexts)), **extra)
        else:
            self._prepare(rows + [(PADDING, [0])] * (size - len(rows)), 0)
            logits = self._graphs[size]()
        assert all(torch.equal(each, logits[0]) for each in logits)
        assert logits[0].dtype == torch.float32
        assert logits[0].is_contiguous()
        result = logits[0].to("cpu", copy=True)
        if extra.get("return_context_logits"):
            result = result.split([len(tokens) for _, tokens in rows])
        return dict(zip([name for name, _ in rows], result, strict=False))

    @torch.inference_mode()
    def capture(self, size):
        """From dummy requests, after one eager run."""
        metadata = self._prepare([(PADDING, [0])] * size, 0)
        record = self._cuda_graph if self.device.type == "cuda" else self._frozen_call
        self._graphs[size] = record(metadata)

    def _cuda_graph(self, metadata):
        gc.collect()  # freeing another graph during a capture would invalidate it
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._forward(metadata)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            logits = self._forward(metadata)

        def replay():
            graph.replay()
            return logits

        return replay

    def _frozen_call(self, metadata):
        """A CPU's nearest thing to a graph: the adapter runs once, and the target each time."""
        targets = [model.target for model in self.models]
        for model in self.models:
            model.target = mock.Mock()
        self._forward(metadata)
        calls = [model.target.forward.call_args.args for model in self.models]
        for model, target in zip(self.models, targets, strict=True):
            model.target = target
        return lambda: self.each_rank(
            lambda rank: targets[rank].forward(*calls[rank]).logits(calls[rank][0])
        )

    def _prepare(self, rows, num_contexts):
        """Fills the device buffers in place. Returns each rank's metadata."""
        stride = len(self.managers[0]._mla)  # the table counts single layers' pages
        offsets = torch.full(self._offsets.shape, -1, dtype=torch.int32)
        cached, slots = [], []
        for position, (name, tokens) in enumerate(rows):
            before, slot, blocks = 0, _caches.DUMMY, [_caches.DUMMY]
            if name is not PADDING:
                before = self._cached.setdefault(name, 0)
                self._cached[name] += len(tokens)
                slot, blocks = self._place(name)
            used = -(-(before + len(tokens)) // 64)
            offsets[1, position, 0, :used] = torch.tensor(blocks[:used]) * stride
            cached.append(before)
            slots.append(slot)
        lengths = torch.tensor([len(tokens) for _, tokens in rows], dtype=torch.int32)
        ids = [token for _, tokens in rows for token in tokens]
        self._offsets.copy_(offsets)
        self._input_ids[: len(ids)].copy_(torch.tensor(ids))
        self._slots[: len(rows)].copy_(torch.tensor(slots))
        kv_lens = self._kv_lens[: len(rows)].copy_(lengths + torch.tensor(cached))
        return [
            _caches.TrtllmAttentionMetadata(
                manager, model.mamba_metadata_cls(self._slots), _caches.KVCacheParams(cached),
                lengths, num_contexts, kv_lens, self._offsets,
            )
            for model, manager in zip(self.models, self.managers, strict=True)
        ]  # fmt: skip

    def _forward(self, metadata, padded_tokens=0, **extra):
        input_ids = self._input_ids[: metadata[0].num_tokens + padded_tokens]
        inputs = {
            "input_ids": input_ids, "position_ids": None, "inputs_embeds": None,
            "multimodal_params": [], "resource_manager": None, "return_context_logits": False,
        } | extra  # fmt: skip
        if inputs["multimodal_params"]:
            is_image = torch.isin(input_ids.cpu(), self.models[0].mm_token_ids)
            inputs["mm_token_indices"] = is_image.nonzero()[:, 0].to(self.device)
            inputs["text_token_indices"] = (~is_image).nonzero()[:, 0].to(self.device)
        return self.each_rank(
            lambda rank: self.models[rank].forward(attn_metadata=metadata[rank], **inputs)
        )

    def _zeros(self, *shape):
        return torch.zeros(shape, dtype=torch.int32, device=self.device)
