"""From a round's readings and each device's record, to verdicts."""

from functools import partial

from pydantic import Field

from detector_service.detectors.crosscheck.accomplices import target_of
from detector_service.detectors.crosscheck.cases import Case, build_cases
from detector_service.detectors.crosscheck.dossier import Dossiers
from detector_service.detectors.crosscheck.readings import Readings, read
from fedrange.api.detector import Detector, Verdict
from fedrange.api.round import Round
from fedrange.storage import Memory

FORGIVING = 0.95
"""What is left of a device's strikes after a round in which it takes part and is no suspect."""
JUMP = 1.4
"""An update this much longer than the device's own past marks a change in its behaviour."""


class Crosscheck(Detector):
    """Checks devices against trusted data, their peers and their own past (our own)."""

    strikes: int = Field(3, ge=2, le=20)
    """Rounds as a suspect, in short order, that get a coalition expelled. Alone, twice as many."""
    leeway: float = Field(1.0, gt=0)
    """Multiplies the evidence of harm or a trigger that it takes. 3 for tables and real devices."""

    def screen(self, round: Round) -> list[Verdict]:
        return self.judge(read(round), round.number, round.memory)

    def recover(self, memory: Memory) -> Memory:
        """Signals belong to the model that was undone, but suspects stay suspects."""
        return {key: memory[key] for key in ("strikes", "reasons", "targets") if key in memory}

    def judge(self, readings: Readings, number: int, memory: Memory) -> list[Verdict]:
        dossiers = Dossiers(memory)
        lengths_before = dossiers.past("length")
        dossiers.add(readings)
        targets: set[int] = memory.setdefault("targets", set())
        build = partial(build_cases, leeway=self.leeway, targets=targets)
        on_record = dict(zip(dossiers.devices, build(dossiers.signals), strict=True))
        cases = on_record | {
            device: max(on_record[device], case, key=_weight)
            for device, case in _todays_cases(readings, build(readings.signals)).items()
        }
        _date_changes(readings, lengths_before, cases, number, memory)
        self._give_strikes(cases, on_record, set(readings.devices), memory)
        verdicts = {
            device: self._decide(device, cases[device], memory) for device in readings.devices
        }
        expelled = {d for d, verdict in verdicts.items() if verdict.decision == "expel"}
        if expelled and "raised" in (removed := dossiers.remove(expelled)):
            targets.add(target_of(removed["raised"]))
        return list(verdicts.values())

    def _give_strikes(
        self, cases: dict[int, Case], on_record: dict[int, Case], present: set[int], memory: Memory
    ) -> None:
        strikes, reasons = memory.setdefault("strikes", {}), memory.setdefault("reasons", {})
        for device, case in cases.items():
            if case.is_suspect and (case.has_allies or device in present):
                strikes[device] = strikes.get(device, 0) + case.strike
                reasons[device] = case.reason
            elif device in strikes and device in present and not self._is_out(device, memory):
                strikes[device] *= FORGIVING
        # A coalition goes as one, its absent members too, so that one recovery serves for them all.
        allies = [d for d, case in on_record.items() if case.is_suspect and case.has_allies]
        if 2 * sum(self._is_out(device, memory) for device in allies) > len(allies):
            strikes.update(dict.fromkeys(allies, self.strikes))

    def _is_out(self, device: int, memory: Memory) -> bool:
        return bool(memory["strikes"].get(device, 0) > self.strikes - 0.45)

    def _decide(self, device: int, case: Case, memory: Memory) -> Verdict:
        is_out, held_before = self._is_out(device, memory), memory.setdefault("held", set())
        if is_out and device in held_before:
            del memory["strikes"][device]
            reason, since = memory["reasons"].pop(device), memory["changed"].get(device)
            return Verdict("expel", case.strength, reason, since)
        if is_out or case.is_suspect:
            held_before.add(device)
            return Verdict("hold", case.strength, memory["reasons"][device])
        return Verdict(score=case.strength)


def _weight(case: Case) -> tuple[float, float]:
    return case.strike * case.is_suspect, case.strength


def _todays_cases(readings: Readings, built: list[Case]) -> dict[int, Case]:
    """From this round alone, which catches an attacker that strikes now and then."""
    cases = dict(zip(readings.devices, built, strict=True))
    for device, twin in zip(readings.devices, readings.twins, strict=True):
        if twin is not None:
            strength = max(1, cases[device].strength)
            cases[device] = Case(strength, f"its update is a copy of device {twin}'s", True)
    return cases


def _date_changes(
    readings: Readings,
    lengths_before: dict[int, float],
    cases: dict[int, Case],
    number: int,
    memory: Memory,
) -> None:
    """For a rollback: the round in which a device first stood out, if it broke with its past then.

    One that stood out gradually may have attacked all along, and gets no date.
    """
    changed: dict[int, int | None] = memory.setdefault("changed", {})
    for device, length in zip(readings.devices, readings.signals["length"].tolist(), strict=True):
        if device not in changed and (cases[device].is_suspect or cases[device].has_allies):
            changed[device] = number if length > JUMP * lengths_before.get(device, length) else None
