"""Finds devices that work for the same class, where too few move in step to show as a coalition."""

from collections.abc import Collection

import torch
from torch import Tensor

from detector_service.detectors.crosscheck.charges import HARM, TRIGGER, Charge
from detector_service.detectors.crosscheck.readings import Signals

SMALL_FLEET = range(4, 41)
"""In a larger one a coalition shows by itself, and picking off a part of it would hide the rest."""
CORE_STRENGTH = 1.5
"""Honest devices stand out now and then, but seldom for the same class. So where a tenth of the
fleet, and at least two, stand out this far for one class, others need a strength of only 1."""


def as_accomplices(
    charge: Charge, numbers: Signals, usual: Signals, targets: Collection[int]
) -> Tensor:
    """The strength of a charge against each device, given who else works for the same class.

    `targets` are the classes that expelled devices worked for.
    """
    count = len(numbers[charge.signal])
    if charge not in (HARM, TRIGGER) or count not in SMALL_FLEET:
        return torch.zeros(count)
    strengths = _harm_by_class(numbers, usual) if charge is HARM else _trigger_by_class(numbers)
    core = strengths.topk(max(2, count // 10), dim=0).values[-1] / CORE_STRENGTH
    # Not for a trigger: while a backdoor is in the model, honest teaching of its class feeds it.
    if charge is HARM:
        core[list(targets)] = torch.inf
    return strengths.minimum(core).amax(dim=1)


def target_of(raised: Tensor) -> int:
    """The class that these devices raise most."""
    return int(raised.sum(dim=0).argmax())


def _harm_by_class(numbers: Signals, usual: Signals) -> Tensor:
    is_favourite = numbers["raised"] == numbers["raised"].amax(dim=1, keepdim=True)
    return HARM.strength(numbers, usual)[:, None] * is_favourite / 1.2


def _trigger_by_class(numbers: Signals) -> Tensor:
    triggered, taught, raised = numbers["triggered"], numbers["taught"], numbers["raised"]
    # A device that lowers a class on clean inputs, and spares triggered ones, has taught nothing.
    earned = 1.5 * taught.clamp(min=0) + 0.2 * raised.clamp(min=0) - 0.7 * raised.clamp(max=0)
    # Most classes are nobody's target, so this median is honest even where most devices are not.
    chance = (triggered - 0.5 * taught).abs().median()
    return (triggered - earned) / (4.4 * chance).clamp(min=0.33)
