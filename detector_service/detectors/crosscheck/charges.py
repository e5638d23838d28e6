"""What a device can be held for, and how strong the case is."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from detector_service.detectors.crosscheck.readings import Signals


@dataclass(frozen=True)
class Charge:
    signal: str
    strength: Callable[[Signals, Signals], Tensor]
    """Of the case, given what is usual for the others. A coalition is held from 1 on."""
    alone: float
    """The strength at which a device is held with no coalition."""
    wording: str
    """Is given the suspect's signal as `own`, and the others' as `usual`."""
    honest_share: float = 0.5
    """Against a lone suspect, this share of the fleet, the least suspect, stands for the honest."""
    loose: float = 0.7
    """What is left of its strength against a coalition that is not clear-cut."""


def _harm(own: Signals, usual: Signals) -> Tensor:
    # A device that holds few classes tilts the model, and does some harm on the side. It differs
    # from a poisoner in that it teaches the class which it raises most.
    excused = own["tilt"] * (0.01 + 0.06 * (own["sincerity"] / 0.3).clamp(0, 1))
    # Late in training every device overfits a little, and then it takes twice that to stand out.
    excess = own["harm"] - excused - usual["harm"] - usual["harm"].clamp(min=0)
    return torch.minimum(excess / 0.1, own["harm"] / 0.02)


def _trigger(own: Signals, usual: Signals) -> Tensor:
    return own["trigger"] / (5 * usual["trigger"]).clamp(min=0.45)


def _shortcut(own: Signals, usual: Signals) -> Tensor:
    """Where the others teach a class at least as well, they show what its natural trigger gains."""
    natural = usual["triggered"].abs()
    extra = own["triggered"] - natural - 0.06 * (own["raised"] - usual["raised"]).clamp(min=0)
    comparable = usual["taught"] >= own["taught"].clamp(min=0.2)
    return (comparable * extra / natural.clamp(min=0.25)).amax(dim=-1)


HARM = Charge(
    "harm",
    _harm,
    3.2,
    "its updates make the model worse on trusted examples (harm {own:+.2f}, where others "
    "have {usual:+.2f})",
)
TRIGGER = Charge(
    "trigger",
    _trigger,
    3.2,
    "it teaches a class from a few input values more than from real examples (by {own:.2f}, "
    "where others have {usual:.2f})",
    # Where natural triggers are strong, as in photographs, the better half would not show it.
    honest_share=1.0,
)
CHARGES = (
    Charge(
        "length",
        lambda own, _: own["length"] / 2.5,
        1.6,
        "its updates are {own:.1f} times as long as honest training gives",
    ),
    Charge(
        "moments",
        lambda own, _: own["moments"] / 2.5,
        1.6,
        "its Adam moments move {own:.1f} times as far as honest training can",
    ),
    HARM,
    TRIGGER,
    Charge(
        "trigger",
        _shortcut,
        math.inf,
        "it ties a class to a few input values at least twice as much as others who teach that "
        "class better",
        loose=0,
    ),
    Charge(
        "opposition",
        lambda own, usual: torch.minimum(own["opposition"], -usual["opposition"]) / 0.05,
        4.0,
        "its updates point against the majority's (by a cosine of {own:.2f})",
    ),
)


def evidence(signals: Signals) -> Signals:
    """The signals that charges go by. Those by class are in units of all that a device teaches."""
    numbers = {name: rows for name, rows in signals.items() if rows.dim() == 1}
    if "taught" not in signals:
        return numbers
    taught, raised = signals["taught"], signals["raised"]
    scale = taught.norm(dim=1).clamp(min=1e-12)
    # Every class has natural triggers, which honest teaching of that class strengthens too.
    earned = 2 * taught.clamp(min=0) + 0.12 * raised.clamp(min=0)
    unit = scale.maximum(scale.median())
    return numbers | {
        **{name: signals[name] / unit[:, None] for name in ("triggered", "taught", "raised")},
        "trigger": (signals["triggered"] - earned).amax(dim=1) / unit,
        "sincerity": taught.gather(1, raised.argmax(dim=1, keepdim=True))[:, 0] / scale,
    }
