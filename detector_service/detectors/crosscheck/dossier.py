"""What crosscheck remembers of each device. It lives in the round's `memory`."""

import torch

from detector_service.detectors.crosscheck.readings import Readings, Signals
from fedrange.storage import Memory

FADING = 0.8
"""What is left of a device's past signals each time that it takes part."""


class Dossiers:
    """Each device's signals, averaged over its recent rounds."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.devices: list[int] = memory.setdefault("devices", [])
        self.signals: Signals = memory.setdefault("signals", {})

    def add(self, readings: Readings) -> None:
        self.devices += sorted(set(readings.devices).difference(self.devices))
        row_of = {device: row for row, device in enumerate(self.devices)}
        rows = torch.tensor([row_of[device] for device in readings.devices])
        weights = self._memory["weights"] = self._padded(self._memory.get("weights"), ())
        weights[rows] = FADING * weights[rows] + 1
        for name, new in readings.signals.items():
            means = self.signals[name] = self._padded(self.signals.get(name), new.shape[1:])
            share = (1 / weights[rows]).view(-1, *[1] * (new.dim() - 1))
            means[rows] = means[rows].lerp(new, share)

    def past(self, name: str) -> dict[int, float]:
        values = self.signals[name].tolist() if self.signals else []
        return dict(zip(self.devices, values, strict=True))

    def remove(self, devices: set[int]) -> Signals:
        """Return what was on record about them."""
        kept = torch.tensor([device not in devices for device in self.devices])
        self.devices[:] = [device for device in self.devices if device not in devices]
        self._memory["weights"] = self._memory["weights"][kept]
        removed = {name: means[~kept] for name, means in self.signals.items()}
        self.signals.update({name: means[kept] for name, means in self.signals.items()})
        return removed

    def _padded(self, means: torch.Tensor | None, shape: tuple[int, ...]) -> torch.Tensor:
        """With zeros for the newcomers."""
        means = torch.zeros(0, *shape) if means is None else means
        missing = len(self.devices) - len(means)
        return torch.cat([means, torch.zeros(missing, *shape)]) if missing else means
