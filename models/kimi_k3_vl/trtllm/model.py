"""A target, behind the interface that the host loads and calls."""

import copy
import dataclasses
import weakref
from typing import Any

import torch
from tensorrt_llm._torch.distributed import AllReduce, AllReduceStrategy
from tensorrt_llm._torch.models.modeling_kimi_k3_vl import KimiK3VisionModel
from tensorrt_llm._torch.models.modeling_kimi_linear import KimiLinearForCausalLM
from tensorrt_llm._torch.models.modeling_multimodal_utils import (
    find_input_mm_embeds,
    get_multimodal_embeddings,
)
from tensorrt_llm._torch.models.modeling_utils import DecoderModel, DecoderModelForCausalLM
from tensorrt_llm.logger import logger
from torch import Tensor

from kimi_k3_vl.batch import ImageRows
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.dry_run import load_kernels
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.trtllm.communicator import HostCommunicator
from kimi_k3_vl.trtllm.views import Pools
from kimi_k3_vl.weights.checkpoint import Checkpoint, WeightSource
from kimi_k3_vl.weights.synthetic import SyntheticWeights

_TEXT_PREFIX = "language_model."
# This bounds the scratch memory of a prompt's logits. The decode path's head may run only once in a
# step, so its steps must fit whole.
_LOGIT_ROWS = 2 * MAX_WIDE_TOKENS


class TrtllmModel(DecoderModelForCausalLM):
    """The host constructs this on the meta device, so the target is built with its weights.

    The target computes the logits, and images go through the host's own vision tower.
    """

    mamba_metadata_cls = KimiLinearForCausalLM.mamba_metadata_cls
    multimodal_data_device_paths = (
        "image.pixel_values",
        "image.image_grid_thw",
        "multimodal_embedding",
    )

    def __init__(self, model_config: Any, deployment: Deployment, target_class: type) -> None:
        config, whole = deployment.config, copy.copy(model_config)
        if composite := "text_config" in config.raw:
            # The executor reads its generation settings from here.
            model_config.pretrained_config = whole.pretrained_config.text_config
        super().__init__(
            DecoderModel(model_config),
            config=model_config,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
        )
        self.all_reduce = AllReduce(
            mapping=model_config.mapping,
            strategy=model_config.allreduce_strategy,
            dtype=model_config.torch_dtype,
        )
        # Without MNNVL, the host may choose NCCL's symmetric windows. It frees those only when a
        # forward pass ends, so a long chunk would hold one for every layer.
        if self.all_reduce.mnnvl_allreduce is None:
            self.all_reduce.strategy = AllReduceStrategy.NCCL
        self.target: Any = None
        self.mm_encoder: Any = None
        self._deployment, self._target_class = deployment, target_class
        self._tower_config = whole if composite and not model_config.disable_mm_encoder else None
        if composite:
            placeholder = whole.pretrained_config.media_placeholder_token_id
            self.mm_token_ids = torch.tensor([placeholder], dtype=torch.int32)
        # The host replaces its manager after measuring memory, and needs the first one's back.
        self._pools: weakref.WeakKeyDictionary[Any, Pools] = weakref.WeakKeyDictionary()

    def load_weights(self, weights: Any) -> None:
        tensors = dict(weights.items())
        # The host may flatten a composite config to its text part, and leave the names alone.
        prefix = _TEXT_PREFIX if any(name.startswith(_TEXT_PREFIX) for name in tensors) else ""
        config = dataclasses.replace(self._deployment.config, tensor_prefix=prefix)
        self._deployment = dataclasses.replace(self._deployment, config=config)
        self._build(Checkpoint(tensors, config))
        if self._tower_config is not None:
            self.mm_encoder = KimiK3VisionModel(self._tower_config)
            self.mm_encoder.load_weights(weights)

    def initialize_dummy_state(self, low: float, high: float, seed: int) -> None:
        """`load_format: dummy` calls this instead of `load_weights`."""
        self._build(SyntheticWeights(self._deployment.config, seed))

    def post_load_weights(self) -> None:
        if self.target is None:
            raise RuntimeError("the host finished loading without handing the model any weights")

    def validate_multimodal_request_data(self, mm_data: dict[str, Any]) -> None:
        """The host calls both checks when it admits a request, so an error fails only that one."""
        if self.mm_encoder is None and _has_media(mm_data):
            raise RequestError("images need a checkpoint's vision tower, and none was loaded")

    def validate_request(self, request: Any) -> None:
        """The host would count a bare placeholder among the image rows of other requests."""
        if self.mm_encoder is None or _has_media(request.py_multimodal_data or {}):
            return
        if (placeholder := int(self.mm_token_ids)) in request.get_tokens(0):
            raise RequestError(f"the prompt has the image token {placeholder}, but no image")

    def _build(self, weights: WeightSource) -> None:
        if self.target is not None:
            raise RuntimeError("a target's weights cannot be replaced; restart the engine")
        device = self.lm_head.weight.device
        comm = HostCommunicator(self.model_config, self.all_reduce, device)
        load_kernels(self._target_class, self._deployment, comm.peer_memory, device)
        self.target = self._target_class(self._deployment, weights, comm, device)
        self.lm_head.weight.data = self.target.head  # This frees the host's unused copy.
        form = "peer memory" if comm.peer_memory else "the host's collectives"
        logger.info(f"kimi-k3: rank {comm.rank} has loaded, and decodes over {form}")

    def forward(
        self, attn_metadata: Any, input_ids: Tensor, return_context_logits: bool = False,
        multimodal_params: list[Any] | None = None, mm_token_indices: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:  # fmt: skip
        """fp32 logits for each request, or for each token under `return_context_logits`."""
        manager = attn_metadata.kv_cache_manager
        if (pools := self._pools.get(manager)) is None:
            pools = self._pools[manager] = Pools.of(attn_metadata, self._deployment)
        with_images = (multimodal_params or [])[: attn_metadata.num_contexts]
        images = self._images(with_images, mm_token_indices) if with_images else None
        batch = pools.batch(attn_metadata, input_ids, images)
        output = self.target.forward(batch, pools.caches)
        if not return_context_logits:
            return output.logits(batch).contiguous()
        hidden = output.hidden[: batch.num_tokens]
        logits = hidden.new_empty(len(hidden), output.head.vocab_size, dtype=torch.float32)
        for rows, out in zip(hidden.split(_LOGIT_ROWS), logits.split(_LOGIT_ROWS), strict=True):
            out.copy_(output.head(rows))
        return logits

    def _images(self, requests: list[Any], rows: Tensor | None) -> ImageRows | None:
        """The host encodes an image once, and picks the embeddings that fall in this chunk."""
        if self.mm_encoder is None:
            if rows is not None and len(rows):
                raise RequestError("images need a checkpoint's vision tower, and none was loaded")
            return None
        whole = get_multimodal_embeddings(
            encoder_forward_fn=self.mm_encoder.forward, multimodal_params=requests
        )
        parts = find_input_mm_embeds(whole, requests)
        found, wanted = sum(map(len, parts)), 0 if rows is None else len(rows)
        if found != wanted:
            raise RequestError(f"a step has {wanted} image tokens, but {found} image embeddings")
        return ImageRows(rows, torch.cat(parts)) if found and rows is not None else None


def _has_media(mm_data: dict[str, Any]) -> bool:
    return any(mm_data.get(key) is not None for key in ("image", "video", "multimodal_embedding"))
