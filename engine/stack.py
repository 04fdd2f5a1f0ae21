"""The transformer, written once against a set of ops. Tokens are packed: no tensor has a batch axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kshot.engine.config import Config
from kshot.kernels.layers import Activation, Linear, Norm
from kshot.kernels.plan import Plan
from kshot.kernels.twins import TorchOps


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sequence
    plan: Plan
    rows: Tensor | None = None  # [rows], ascending: the tokens whose hidden states are wanted; None for all
    rows_plan: Plan | None = None  # `plan` with only those tokens as queries
    types: Tensor | None = None  # [tokens], BERT's segment ids; None for all 0


@dataclass(frozen=True)
class Block:
    qkv: Linear
    q_norm: Norm | None
    k_norm: Norm | None
    out: Linear
    middle_norm: Norm
    up: Linear
    down: Linear
    end_norm: Norm  # in a pre-norm model, the norm that opens the next block, or the final one


class Stack:
    """A model's embeddings and blocks, as views of `parameters` (named as in `families`)."""

    def __init__(self, config: Config, parameters: dict[str, Tensor]) -> None:
        self.config, self.parameters = config, parameters
        self.device = parameters["tokens.weight"].device
        self.entry_norm = self.norm("entry_norm" if config.post_norm else "0.start_norm", config.post_norm)
        self.blocks = [self._block(i) for i in range(config.layers)]
        self.frequencies = torch.tensor(config.frequencies, device=self.device)

    def linear(self, name: str, activation: Activation = "none", gated: bool = False) -> Linear:
        return Linear(self.parameters[f"{name}.weight"], self.parameters.get(f"{name}.bias"), activation, gated)

    def norm(self, name: str, replaces_stream: bool = False) -> Norm:
        weight, bias = self.parameters[f"{name}.weight"], self.parameters.get(f"{name}.bias")
        return Norm(weight, bias, self.config.eps, self.config.rms, replaces_stream)

    def _block(self, i: int) -> Block:
        config = self.config
        following = f"{i + 1}.start_norm" if i + 1 < config.layers else "final_norm"
        has_head_norms = f"{i}.q_norm.weight" in self.parameters
        return Block(
            qkv=self.linear(f"{i}.qkv"),
            q_norm=self.norm(f"{i}.q_norm") if has_head_norms else None,
            k_norm=self.norm(f"{i}.k_norm") if has_head_norms else None,
            out=self.linear(f"{i}.out"),
            middle_norm=self.norm(f"{i}.middle_norm", config.post_norm),
            up=self.linear(f"{i}.up", config.activation, config.gated),
            down=self.linear(f"{i}.down"),
            end_norm=self.norm(f"{i}.end_norm" if config.post_norm else following, config.post_norm),
        )

    def forward(self, ops: TorchOps, batch: Batch, caches: Sequence[Tensor | None]) -> Tensor:
        """The final hidden states in fp32, [rows, width]. `caches` has one entry for each layer."""
        stream = self._embed(batch)
        x = ops.norm(stream, self.entry_norm)
        if self.config.post_norm:
            stream = x = ops.dropout(x)
        else:
            stream = ops.dropout(stream)
        angles = self._angles(batch.positions)
        for block, cache in zip(self.blocks, caches, strict=True):
            last = block is self.blocks[-1]
            rows, plan = (batch.rows, batch.rows_plan) if last and batch.rows_plan else (None, batch.plan)
            attended = ops.attend(*self._project(ops, block, x, angles, rows), cache, plan, self.config.scale)
            stream = _take(stream, rows)
            if self.config.parallel:
                stream, x = ops.add_linear(stream, attended, block.out), ops.norm(stream, block.middle_norm)
            else:
                stream, x = ops.add_norm(stream, attended, block.out, block.middle_norm)
            x = ops.linear(x, block.up)
            if not last:
                stream, x = ops.add_norm(stream, x, block.down, block.end_norm)
        return ops.norm(ops.add_linear(stream, x, block.down), block.end_norm)

    def _embed(self, batch: Batch) -> Tensor:
        stream = F.embedding(batch.tokens, self.parameters["tokens.weight"])
        if (types := self.parameters.get("types.weight")) is not None:
            stream = stream + (types[0] if batch.types is None else F.embedding(batch.types, types))
        if (positions := self.parameters.get("positions.weight")) is not None:
            stream = stream + F.embedding(batch.positions + self.config.position_offset, positions)
        return stream

    def _angles(self, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        if not self.config.frequencies:
            return None
        angles = positions[:, None] * self.frequencies
        return angles.cos() * self.config.rotary_scale, angles.sin() * self.config.rotary_scale

    def _project(
        self, ops: TorchOps, block: Block, x: Tensor, angles: tuple[Tensor, Tensor] | None, rows: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries [rows, heads, dim], and keys and values [tokens, kv heads, dim]."""
        config = self.config
        q_width, kv_width = config.heads * config.head_dim, 2 * config.kv_heads * config.head_dim
        if rows is None:
            q, kv = ops.linear(x, block.qkv).split_with_sizes([q_width, kv_width], dim=1)
        else:
            q = ops.linear(_take(x, rows), block.qkv.part(0, q_width))
            kv = ops.linear(x, block.qkv.part(q_width, q_width + kv_width))
        q = q.unflatten(1, (config.heads, config.head_dim))
        k, v = kv.unflatten(1, (2, config.kv_heads, config.head_dim)).unbind(1)
        if block.q_norm and block.k_norm:
            q, k = ops.norm(q, block.q_norm), ops.norm(k, block.k_norm)
        if angles:
            cos, sin = angles
            q, k = ops.rotate(q, _take(cos, rows), _take(sin, rows)), ops.rotate(k, cos, sin)
        return q, k, v


def _take(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows)
