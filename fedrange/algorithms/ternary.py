import math

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fedrange.api.algorithm import Algorithm
from fedrange.codecs.changes import add_change
from fedrange.codecs.chunks import level_chunks, tensorwise_index_chunks
from fedrange.codecs.levels import to_signs
from fedrange.codecs.quantize import Selection
from fedrange.codecs.select import largest
from fedrange.models.layout import Layout
from fedrange.state import Update, stack
from fedrange.storage import Memory
from fedrange.v1.round_pb2 import RoundId
from fedrange.v1.tensors_pb2 import TensorChunk

MIN_UP, MIN_DOWN = 100, 400  # with fewer entries, a message is mostly framing
BOOSTED_DENSITY = 0.001


class Ternary(Algorithm):
    """Sparse signs both ways, with error feedback (after Sattler et al., 2019)."""

    keeps_moments = True
    feedback = 0.95
    up: float = Field(0.0007, gt=0, le=1)
    """The share of the weights in an upload at first, or 100 if that is more."""
    down: float = Field(0.0028, gt=0, le=1)
    """The share of the weights in a round's download at first, or 400 if that is more."""
    warm_rounds: int = Field(60, ge=1)
    """After this many rounds, messages grow, `boost` fades and `pullback` begins."""
    growth: float = Field(32.0, ge=1)
    """Messages grow with the cube of the round, up to this many times their first size."""
    pullback: float = Field(0.25, ge=0, lt=1)
    """A step back towards the first model, as a share of the length of the devices' mean update."""
    boost: float = Field(2.0, ge=1, le=100)
    """The aggregator's step size at first, for uploads of 0.1% or less. Denser ones get less."""
    momentum: float = Field(0.5, ge=0, lt=1)
    """Of the aggregator's steps."""
    balance: float = Field(0.2, ge=0, le=1)
    """Entries compete by magnitude over their tensor's size to this power."""

    def max_entries(self, layout: Layout) -> int:
        return _entries(self.up, MIN_UP, self.growth, layout)

    def encode(
        self, updates: list[Update], layout: Layout, round_id: RoundId
    ) -> list[list[TensorChunk]]:
        keep = _entries(self.up, MIN_UP, self._growth(round_id), layout)
        return self._compress(stack(updates), keep, layout)

    def encode_change(
        self, change: Tensor, memory: Memory, layout: Layout, round_id: RoundId
    ) -> list[TensorChunk]:
        growth = self._growth(round_id)
        # Denser uploads leave less to make up for, and the full boost would overshoot.
        density = _entries(self.up, MIN_UP, 1, layout) / layout.size
        boost = self.boost * min(1, math.sqrt(BOOSTED_DENSITY / density)) / growth
        velocity = memory["velocity"] = change + self.momentum * memory.get("velocity", 0)
        owed = memory.get("residual", 0) + max(boost, 1 - self.momentum) * velocity
        moved = memory.get("moved", torch.zeros_like(change))
        if round_id.round > self.warm_rounds:
            # The coarse early steps leave a model that overfits, and training alone keeps them.
            owed -= self.pullback * change.norm() * functional.normalize(moved, dim=0)
        (chunks,) = self._compress(
            owed[None], _entries(self.down, MIN_DOWN, growth, layout), layout
        )
        memory["residual"] = add_change(owed, chunks, layout, sign=-1)
        memory["moved"] = add_change(moved.clone(), chunks, layout)
        return chunks

    def _growth(self, round_id: RoundId) -> float:
        """The last points of accuracy lie in many small changes, which take larger messages."""
        return min(self.growth, max(1, round_id.round / self.warm_rounds) ** 3)

    def _compress(self, rows: Tensor, keep: int, layout: Layout) -> list[list[TensorChunk]]:
        # A weight of a small tensor, such as a first filter, matters more than one of a large.
        scores = rows.abs()
        for size, part in zip(layout.sizes, scores.split(layout.sizes, dim=1), strict=True):
            part.mul_(max(1, size) ** -self.balance)
        selection = Selection.of(largest(scores, keep), layout)
        pairs = zip(selection.indices_by_update(), to_signs(rows, selection), strict=True)
        return [
            tensorwise_index_chunks(indices, layout) + level_chunks("weights", signs)
            for indices, signs in pairs
        ]


def _entries(share: float, least: int, growth: float, layout: Layout) -> int:
    return min(layout.size, math.ceil(max(share * layout.size, least) * growth))
