"""K3's forward pass over the narrow weights: batched, differentiable, and of fixed shapes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from examples.train_demo.data import GRID
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.vision import VisionConfig
from kimi_k3_vl.layers.vision import _TOWER_EPS, _rotary
from kimi_k3_vl.weights.narrow import REPEATS, narrow, round_to_mxfp4, shapes

_CHUNK = 32  # its decay is split at the middle, so each factor stays within e^±80


def initial_weights(config: ModelConfig) -> dict[str, Tensor]:
    table = shapes(narrow(config)) | _vision_shapes(VisionConfig.of(config))
    return {name: _initial(name, shape) for name, shape in table.items()}


def _initial(name: str, shape: tuple[int, ...]) -> Tensor:
    if name.endswith(("res_proj.weight", "A_log", "correction_bias")):
        return torch.zeros(shape)
    if name.endswith("dt_bias"):
        return torch.empty(shape).uniform_(-7, -1)
    if len(shape) == 1:
        return torch.ones(shape)
    if "embed_tokens" in name or "pos_emb" in name:
        return torch.randn(shape) * (0.5 if len(shape) == 2 else 0.1)
    small = name.endswith(("o_proj.weight", "down_proj.weight", "expert_up_proj.weight"))
    return torch.randn(shape) * (0.3 if small else 1) / math.sqrt(math.prod(shape[1:]))


def _vision_shapes(tower: VisionConfig) -> dict[str, tuple[int, ...]]:
    width, inner = tower.width, tower.heads * tower.head_dim
    table = {
        "vision_tower.patch_embed.proj": (width, 3, tower.patch, tower.patch),
        "vision_tower.patch_embed.pos_emb": (*tower.table_shape, width),
        "vision_tower.encoder.final_layernorm": (width,),
        "mm_projector.proj.0": (4 * width, 4 * width),
        "mm_projector.proj.2": (tower.text_width, 4 * width),
        "mm_projector.post_norm": (tower.text_width,),
    }
    block = {
        "norm0": (width,), "wqkv": (3 * inner, width), "wo": (width, inner), "norm1": (width,),
        "mlp.fc0": (tower.mlp_width, width), "mlp.fc1": (width, tower.mlp_width),
    }  # fmt: skip
    for index in range(tower.num_layers):
        table |= {f"vision_tower.encoder.blocks.{index}.{k}": shape for k, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in table.items()}


class Network:
    """`weights` have their published names. Constants are those of the widened model."""

    def __init__(self, config: ModelConfig, weights: dict[str, Tensor]) -> None:
        self.config, self.tower, self.weights = narrow(config), VisionConfig.of(config), weights
        self.loads: dict[str, Tensor] = {}  # each router's bias, and how often each expert won
        self.mixtures: list[Tensor] = []  # the last pass's tap after each layer
        device = next(iter(weights.values())).device
        turns = _rotary(GRID, GRID, self.tower.head_dim, device)
        self._turns = turns[:, None]
        # For each length of a picture's side, the matrix that resizes the table of positions.
        eye = torch.eye(self.tower.table_shape[0], device=device)[None]
        resized = [F.interpolate(eye, size=max(n, 1), mode="linear")[0].T for n in range(GRID + 1)]
        self._resize = torch.stack([F.pad(m, (0, 0, 0, GRID - len(m))) for m in resized])

    def __call__(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Logits [rows, tokens, vocabulary], and the mean embedding of each picture."""
        config, root = self.config, "language_model.model"
        features, means = self.vision(batch["patches"], batch["grids"])
        table = torch.cat([self.weights[f"{root}.embed_tokens.weight"], features.float()])
        is_text = batch["features"] < 0
        prefix = F.embedding(
            batch["ids"].where(is_text, batch["features"] + config.vocab_size), table
        )
        snapshots: list[Tensor] = []
        x, self.mixtures = prefix, []
        for index, is_kda in enumerate(config.is_kda):
            layer = f"{root}.layers.{index}"
            x = self.norm(x, f"{layer}.input_layernorm")
            out = (self.kda if is_kda else self.mla)(x, f"{layer}.self_attn")
            if index % config.attn_res_block_size == 0:
                snapshots.append(prefix)
                prefix = out.float()
            else:
                prefix = prefix + out
            x = self.mix([*snapshots, prefix], f"{layer}.mlp_res")
            x = self.norm(x, f"{layer}.post_attention_layernorm")
            if index < config.dense_layers:
                prefix = prefix + self.glu(x, f"{layer}.mlp")
            else:
                prefix = prefix + self.moe(x, f"{layer}.block_sparse_moe")
            last = index + 1 == config.num_layers
            site = "output_attn_res" if last else f"layers.{index + 1}.self_attention_res"
            x = self.mix([*snapshots, prefix], f"{root}.{site}")
            self.mixtures.append(x.detach())
        return self.linear(self.norm(x, f"{root}.norm"), "language_model.lm_head"), means

    def linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"].flatten(1))

    def norm(self, x: Tensor, name: str, eps: float | None = None) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        normed = F.rms_norm(x.float(), weight.shape, weight, eps or self.config.eps)
        return normed.bfloat16() if torch.is_autocast_enabled(x.device.type) else normed

    def mix(self, sources: list[Tensor], site: str) -> Tensor:
        query = self.weights[f"{site}_norm.weight"] * self.weights[f"{site}_proj.weight"][0]
        stack = torch.stack(sources)
        scores = (F.rms_norm(stack, query.shape, eps=self.config.eps) * query).sum(-1, keepdim=True)
        return (scores.softmax(0) * stack).sum(0)

    def situ(self, gate: Tensor, up: Tensor) -> Tensor:
        a, b = self.config.situ_clamps
        return (gate / a).tanh() * gate.sigmoid() * ((up / b).tanh() * (a * b))

    def glu(self, x: Tensor, name: str) -> Tensor:
        gate, up = (self.linear(x, f"{name}.{part}_proj") for part in ("gate", "up"))
        return self.linear(self.situ(gate, up), f"{name}.down_proj")

    def moe(self, x: Tensor, name: str) -> Tensor:
        """Every expert runs on every token, in MXFP4, and the router's choice masks them."""
        count, bias = self.config.num_experts, f"{name}.gate.e_score_correction_bias"
        scores = self.linear(x, f"{name}.gate").float().sigmoid()
        biased = (scores + self.weights[bias]).detach()
        chosen = (biased[..., None] < biased[..., None, :]).sum(-1) < self.config.top_k
        self.loads[bias] = chosen.float().mean((0, 1))
        shares = scores * chosen / ((scores * chosen).sum(-1, keepdim=True) + 1e-20)
        names = [f"{name}.experts.{e}.w{n}.weight" for n in (1, 3, 2) for e in range(count)]
        exact = torch.stack([self.weights[name] for name in names])  # all three are square
        values, exponents = round_to_mxfp4(exact.detach())
        rounded = (values * exponents.exp2()).flatten(-2)
        gate, up, down = (exact + (rounded - exact.detach())).chunk(3)
        z = self.linear(x, f"{name}.routed_expert_down_proj")
        hidden = self.situ(F.linear(z, gate.flatten(0, 1)), F.linear(z, up.flatten(0, 1)))
        hidden = hidden.unflatten(-1, (count, -1)) * shares[..., None].to(hidden.dtype)
        y = F.linear(hidden.flatten(-2), down.transpose(0, 1).flatten(1))
        y = self.norm(y, f"{name}.routed_expert_norm")
        return self.linear(y, f"{name}.routed_expert_up_proj") + self.glu(
            x, f"{name}.shared_experts"
        )

    def mla(self, x: Tensor, name: str) -> Tensor:
        config = self.config
        heads = (config.mla_heads, -1)
        q_a = self.norm(self.linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm", 1e-6)
        q = self.linear(q_a, f"{name}.q_b_proj").unflatten(-1, heads)
        latent, shared = self.linear(x, f"{name}.kv_a_proj_with_mqa").split(config.kv_rank, -1)
        kv = self.linear(self.norm(latent, f"{name}.kv_a_layernorm", 1e-6), f"{name}.kv_b_proj")
        k, v = kv.unflatten(-1, heads).split(config.nope_dim, -1)
        k = torch.cat([k, shared[:, :, None].expand(-1, -1, *heads)], -1)
        v = F.pad(v, (0, config.rope_dim))  # FlashAttention takes one head size
        out = F.scaled_dot_product_attention(
            *(t.transpose(1, 2) for t in (q, k, v)),
            is_causal=True,
            scale=math.sqrt(REPEATS / q.shape[-1]),
        )
        out = out.transpose(1, 2)[..., : config.v_dim].flatten(2)
        return self.linear(out * self.linear(x, f"{name}.g_proj").sigmoid(), f"{name}.o_proj")

    def kda(self, x: Tensor, name: str) -> Tensor:
        config, weights = self.config, self.weights
        heads, dim = config.kda_heads, config.kda_head_dim

        def chunks(t: Tensor) -> Tensor:
            """[rows, tokens, heads * n] -> fp32 [chunks, rows, heads, chunk, n]."""
            t = t.unflatten(2, (heads, -1)).unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4)
            return t.to(torch.float32, memory_format=torch.contiguous_format, copy=True)

        def convolved(part: str) -> Tensor:
            z = weights[f"{name}.{part}_proj.weight"].expand(len(x), -1, -1) @ earlier.mT
            taps = weights[f"{name}.{part}_conv1d.weight"]
            return chunks(F.silu(F.conv1d(z, taps, groups=len(taps))).mT)

        earlier = F.pad(x, (0, 0, config.conv_taps - 1, 0))
        q, k, v = map(convolved, "qkv")
        q, k = (F.rms_norm(t, (dim,), eps=1e-6 / (REPEATS * dim)) for t in (q, k))
        f = chunks(self.linear(self.linear(x, f"{name}.f_a_proj"), f"{name}.f_b_proj"))
        rate = weights[f"{name}.A_log"][:heads, None, None].exp()
        decay = (rate * (f + weights[f"{name}.dt_bias"].view(heads, 1, dim))).sigmoid()
        beta = chunks(self.linear(x, f"{name}.b_proj")).sigmoid()
        # q and k are longer than unit vectors by the root of `dim`. Beta makes up for that, and
        # the 1 / sqrt(head size) that is left out of the output goes into its norm's epsilon.
        with torch.autocast(x.device.type, enabled=False):
            out = _delta_rule(q, k, v, config.decay_bound * decay, beta / dim)
        out = self.norm(out, f"{name}.o_norm", config.eps * REPEATS * dim)
        out = out.permute(1, 0, 3, 2, 4).reshape(*x.shape[:2], -1)
        return self.linear(out * self.linear(x, f"{name}.g_proj").sigmoid(), f"{name}.o_proj")

    def vision(self, patches: Tensor, grids: Tensor) -> tuple[Tensor, Tensor]:
        """Pictures lie at the top left of a full grid. Returns all tokens, and the means."""
        tower, root = self.tower, "vision_tower"
        down, across = self._resize[grids].unbind(1)
        inside = down.any(-1)[:, :, None] & across.any(-1)[:, None]
        blend = (down[:, :, None, :, None] * across[:, None, :, None, :]).flatten(3).flatten(1, 2)
        x = (blend @ self.weights[f"{root}.patch_embed.pos_emb.weight"].flatten(0, 1)).float()
        x = x + self.linear(
            patches.flatten(3).flatten(1, 2) / 127.5 - 1, f"{root}.patch_embed.proj"
        )
        for index in range(tower.num_layers):
            block = f"{root}.encoder.blocks.{index}"
            qkv = self.linear(self.norm(x, f"{block}.norm0", _TOWER_EPS), f"{block}.wqkv")
            qk, v = qkv.unflatten(-1, (3, tower.heads, -1)).split(2, 2)
            pairs = torch.view_as_complex(qk.float().unflatten(-1, (-1, 2))) * self._turns
            q, k = torch.view_as_real(pairs).flatten(-2).to(v.dtype).unbind(2)
            out = F.scaled_dot_product_attention(
                *(t.transpose(1, 2) for t in (q, k, v[:, :, 0])), inside.flatten(1)[:, None, None]
            )
            x = x + self.linear(out.transpose(1, 2).flatten(2), f"{block}.wo")
            hidden = self.linear(self.norm(x, f"{block}.norm1", _TOWER_EPS), f"{block}.mlp.fc0")
            x = x + self.linear(F.gelu(hidden, approximate="tanh"), f"{block}.mlp.fc1")
        x = self.norm(x, f"{root}.encoder.final_layernorm", _TOWER_EPS)
        x = x.view(len(x), GRID // 2, 2, GRID // 2, 2, -1).transpose(2, 3).flatten(3)
        x = self.linear(F.gelu(self.linear(x, "mm_projector.proj.0")), "mm_projector.proj.2")
        x = self.norm(x, "mm_projector.post_norm", tower.projector_eps)
        inside = inside[:, ::2, ::2, None]
        return x.flatten(0, 2), (x * inside).sum((1, 2)) / inside.sum((1, 2))


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Each is [chunks, rows, heads, chunk, n]. The state is key by value."""
    total = log_decay.cumsum(-2)
    middle, end = total[..., _CHUNK // 2, None, :].detach(), total[..., -1:, :]
    later, since_start = (total - middle).exp(), total.exp()
    earlier, written = (k * (middle - total).exp()).mT, beta * k
    overlap = ((written * later) @ earlier).tril(-1)
    eye = torch.eye(_CHUNK, device=q.device)
    inverse = torch.linalg.solve_triangular(overlap, eye, upper=False, unitriangular=True)
    values, keys = inverse @ (beta * v), inverse @ (written * since_start)
    to_end = (k * (end - total).exp()).mT
    keep = torch.diag_embed(end[..., 0, :].exp()) - to_end @ keys
    added = (to_end @ values).flatten(1, 2).unbind()
    states = [torch.zeros_like(added[0])]
    for matrix, new in zip(keep.flatten(1, 2).unbind()[:-1], added, strict=False):
        states.append(torch.baddbmm(new, matrix, states[-1]))
    state = torch.stack(states).view_as(keep)
    return (q * since_start) @ state + ((q * later) @ earlier).tril() @ (values - keys @ state)
