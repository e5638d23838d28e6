"""Weighs the signals of a set of devices, and says who is a suspect and why."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from detector_service.detectors.crosscheck.accomplices import as_accomplices
from detector_service.detectors.crosscheck.charges import CHARGES, Charge, evidence
from detector_service.detectors.crosscheck.coalitions import Peers
from detector_service.detectors.crosscheck.readings import Signals

MAX_PEERS = 1000
"""A larger fleet is judged in blocks, because time grows with the cube of this."""
IN_STEP, ALONE, SAME_AIM = 1.0, 0.5, 1 / 3
"""The strike for a round as a suspect. A part of a coalition is held for longer, which gives the
rest time to show: each expulsion costs a recovery, and leaves fewer to find the others by."""


@dataclass(frozen=True)
class Case:
    strength: float = 0.0
    reason: str = ""
    has_allies: bool = False
    """It is a suspect along with others, or at least belongs to a clear-cut set."""
    strike: float = IN_STEP

    @property
    def is_suspect(self) -> bool:
        return self.strength >= 1


def build_cases(signals: Signals, leeway: float, targets: Collection[int]) -> list[Case]:
    """The strongest case against each device, alone or as a member of a coalition."""
    blocks = math.ceil(len(signals["direction"]) / MAX_PEERS)
    pieces = {name: rows.tensor_split(blocks) for name, rows in signals.items()}
    return [
        case
        for block in range(blocks)
        for case in _among_peers({name: pieces[name][block] for name in signals}, leeway, targets)
    ]


def _among_peers(signals: Signals, leeway: float, targets: Collection[int]) -> list[Case]:
    # A wrecked model gives numbers that overflow.
    numbers = {name: x.nan_to_num().clamp(-1e6, 1e6) for name, x in evidence(signals).items()}
    peers, count = Peers(signals["direction"]), len(signals["direction"])
    strongest, reasons = torch.zeros(count), [""] * count
    in_step = torch.zeros(count, dtype=torch.bool)
    same_aim, stands_alone = in_step.clone(), in_step.clone()

    def press(charge: Charge, strengths: Tensor, own: Tensor, usual: Signals, more: str) -> Tensor:
        """Keep the stronger case against each device, and return who is a suspect by this one."""
        strengths = strengths / (leeway if charge.signal in ("harm", "trigger") else 1)
        for row in ((strengths > strongest) & (strengths >= 1)).nonzero()[:, 0].tolist():
            reasons[row] = charge.wording.format(own=own[row], usual=usual[charge.signal]) + more
        torch.maximum(strongest, strengths, out=strongest)
        return strengths >= 1

    coalitions = cache(lambda signal: peers.coalitions(numbers[signal]))
    for charge in CHARGES:
        if (own := numbers.get(charge.signal)) is None:
            continue
        usual = _medians(numbers, own <= own.quantile(charge.honest_share))
        strengths = charge.strength(numbers, usual) / charge.alone
        stands_alone |= press(charge, strengths, own, usual, "")
        strengths = as_accomplices(charge, numbers, usual, targets)
        same_aim |= press(
            charge, strengths, own, usual, ", and it is not the only one to work for that class"
        )
        for members, is_clear_cut in coalitions(charge.signal):
            theirs, usual = _medians(numbers, members), _medians(numbers, ~members)
            strengths = charge.strength(theirs, usual) * members
            if not is_clear_cut:  # it may take in bystanders, so each member must stand out too
                strengths *= charge.loose * (own > own[~members].quantile(0.9))
            shared = theirs[charge.signal].expand(count)
            more = f", and it moves in step with {int(members.sum()) - 1} other devices"
            suspects = press(charge, strengths, shared, usual, more)
            in_step |= members if is_clear_cut else suspects
    strikes = torch.where(in_step, IN_STEP, torch.where(stands_alone, ALONE, SAME_AIM))
    allied = in_step | same_aim
    return list(map(Case, strongest.tolist(), reasons, allied.tolist(), strikes.tolist()))


def _medians(numbers: Signals, rows: Tensor) -> Signals:
    return {name: values[rows].quantile(0.5, dim=0) for name, values in numbers.items()}
