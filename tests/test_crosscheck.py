"""crosscheck on real fleets of digits, and its parts on made-up numbers."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fedrange
from detector_service.detectors.crosscheck import cases, form
from detector_service.detectors.crosscheck.coalitions import Peers
from detector_service.detectors.crosscheck.detector import Crosscheck
from detector_service.detectors.crosscheck.readings import Readings

from helpers import attack_round, round_of, update_of

FLEET = {
    "seed": 5,
    "rounds": 12,
    "model.name": "mlp",
    "devices.count": 16,
    "train": {"lr": 3e-3, "batch": 8},
    "detector.name": "crosscheck",
}
TRIGGER = {"trigger": {"top": 3, "left": 0, "size": 2}, "target": 6}


@pytest.mark.parametrize(
    ("attack", "changes", "reason"),
    [
        ({"attack": "scaling", "share": 0.5, **TRIGGER}, {}, "few input values"),
        (
            {"attack": "label-flip", "share": 0.7},
            {"data.partition": "dirichlet"},
            "worse on trusted",
        ),
        ({"attack": "alie-backdoor", "share": 0.5, "z": 1, **TRIGGER}, {}, "copy of device"),
        ({"attack": "moments", "count": 1}, {}, "Adam moments"),
        ({"attack": "moments", "count": 1, "effect": "reverse"}, {}, "Adam moments"),
        ({"attack": "sign-flip", "share": 0.25}, {"data.trusted": 0}, "against the majority"),
        ({"attack": "gaussian", "share": 0.25}, {"algorithm.name": "ternary"}, "times as long"),
    ],
    ids=lambda value: value.get("attack", "") if isinstance(value, dict) else "",
)
def test_attackers_are_held_and_then_expelled_with_a_reason(run, attack, changes, reason):
    result = run(FLEET | changes | {"attackers.bad": attack})
    assert result.expelled == result.coalitions["bad"].devices
    assert result.screening.fpr < 0.02
    verdicts = [verdict for record in result.verdicts for verdict in record.verdicts]
    for device in result.expelled:
        *earlier, last = (verdict for verdict in verdicts if verdict.device == device)
        assert "hold" in [verdict.decision for verdict in earlier]
        assert reason in last.reason


def test_a_backdoor_at_no_scale_gets_in_and_is_undone(fedrange_run):
    result = fedrange_run("demo", {"attackers.backdoor": {"scale": 1, "share": 0.4}, "rounds": 8})
    assert result.history[1].asr > 0.9
    assert (result.detection.f1, result.attempts, result.unrecovered) == (1, 2, [])
    assert result.asr < 0.1


def test_honest_groups_with_their_own_labels_stay_and_a_replay_agrees(run):
    labels = {"partition": "labels", "labels": [[0], [1, 2, 3, 4], [5, 6, 7, 8, 9]]}
    result = run(FLEET | {"data": labels, "rounds": 20, "aggregator.record": True})
    assert result.expelled == []
    # For a round, devices with the same single class can pass for accomplices.
    assert result.screening.fpr < 0.02
    assert fedrange.replay(result.folder).verdicts == result.verdicts


def test_a_late_attack_is_dated_for_a_rollback(run):
    attack = {"attack": "scaling", "share": 0.25, "scale": 5, "start": 8, **TRIGGER}
    recovery = {"recovery": "rollback", "keep_every": 1}
    result = run(FLEET | {"attackers.bad": attack, "aggregator": recovery})
    assert result.detection.f1 == 1
    assert {v.since for r in result.verdicts for v in r.verdicts if v.decision == "expel"} == {8}


def directions(count, members):
    """Honest devices differ widely along a few lines, and the members share one more."""
    rows = 3 * torch.randn(count, 8) @ torch.randn(8, 512) / 8**0.5 + torch.randn(count, 512)
    rows[members] += 2 * torch.randn(512)
    return rows - rows.mean(dim=0)


@pytest.mark.parametrize("size", [5, 50, 70])
def test_noisy_evidence_grows_into_the_whole_coalition(size):
    truth = torch.arange(100) < size
    tries = [
        Peers(directions(100, truth)).coalitions(3 * truth + torch.randn(100)) for _ in range(20)
    ]
    exact = [any(torch.equal(one.members, truth) for one in found) for found in tries]
    assert sum(exact) >= (8 if size == 5 else 20)  # a run gets two tries a round


def test_a_fleet_with_no_groups_has_no_clear_cut_coalition():
    for _ in range(20):
        found = Peers(directions(60, slice(0))).coalitions(torch.randn(60))
        assert not any(one.is_clear_cut for one in found)


def readings(devices, long):
    length = torch.tensor([9.0 if device in long else 1.0 for device in devices])
    signals = {"direction": torch.randn(len(devices), 64), "length": length}
    return Readings(devices, signals, [None] * len(devices))


def test_a_late_joiner_is_judged_and_a_suspect_stays_one_over_a_recovery(monkeypatch):
    monkeypatch.setattr(cases, "MAX_PEERS", 4)  # so that the fleet is judged in blocks
    detector, memory, decisions = Crosscheck(), {}, []
    for number in range(1, 10):
        devices = [0, 1, 2, 3, 4] + [9] * (number > 3)
        *others, last = detector.judge(readings(devices, long={9}), number, memory)
        assert {verdict.decision for verdict in others} == {"accept"}
        decisions.append(last.decision)
        memory = detector.recover(memory) if number == 6 else memory
    assert decisions == ["accept"] * 3 + ["hold"] * 5 + ["expel"]


def lessons(devices, backdoors=(), harmful=()):
    """Ten classes, taught alike. The hostile, given as (device, class), move in no common way."""
    count = len(devices)
    signals = {name: 0.02 * torch.randn(count, 10) for name in ("triggered", "raised")}
    signals |= {"taught": torch.full((count, 10), 0.1), "direction": torch.eye(count, 64)}
    signals |= {"harm": torch.zeros(count), "tilt": torch.zeros(count), "length": torch.ones(count)}
    signals["triggered"] += 0.05  # what natural triggers gain from that teaching
    for device, target in backdoors:
        if device in devices:
            signals["triggered"][devices.index(device), target] = 0.4
    for device, target, harm in harmful:
        if device in devices:
            signals["raised"][devices.index(device), target] = 1
            signals["harm"][devices.index(device)] = harm
    return Readings(devices, signals, [None] * count)


def expulsions(**hostile):
    """By device, the round in which it goes. A recovery follows each expulsion."""
    detector, memory, gone = Crosscheck(), {}, {}
    for number in range(1, 21):
        devices = [device for device in range(10) if device not in gone]
        verdicts = detector.judge(lessons(devices, **hostile), number, memory)
        now = {d: number for d, v in zip(devices, verdicts, strict=True) if v.decision == "expel"}
        gone, memory = gone | now, detector.recover(memory) if now else memory
    return gone


def test_evidence_that_is_too_weak_alone_counts_when_it_is_for_the_same_class():
    assert expulsions(backdoors=[(2, 7), (5, 3)]) == {}
    assert expulsions(backdoors=[(2, 7), (5, 7)]) == {2: 8, 5: 8}
    assert expulsions(harmful=[(2, 7, 0.25), (5, 3, 0.25)]) == {}
    assert expulsions(harmful=[(2, 7, 0.25), (5, 7, 0.25)]) == {2: 8, 5: 8}


def test_an_expelled_device_still_counts_as_an_accomplice_after_the_recovery():
    assert expulsions(harmful=[(2, 7, 0.9), (5, 7, 0.15), (6, 3, 0.15)]) == {2: 6, 5: 14}


def test_a_majority_of_short_updates_does_not_frame_the_honest():
    view = attack_round(devices=8, compressed=True)
    updates = [replace(u, weights=u.weights / (20 if u.device > 1 else 1)) for u in view.own]
    round = round_of(updates, state=view.state, model=view.trainer.model)
    assert form.lengths(round)[0].max() < 2.5
    assert form.lengths(replace(round, trusted=round.trusted[:0]))[0].max() > 10


def test_devices_with_nothing_to_learn_are_alike_but_are_no_twins():
    first, second = torch.randn(50), torch.rand(50) + 0.1
    state = fedrange.State(weights=torch.zeros(50), first_moment=first, second_moment=second)
    forged = torch.randn(50)
    rows = [-first / second.sqrt() + 1e-3 * torch.randn(50) for _ in range(2)] + [forged] * 2
    round = round_of([update_of(row, n) for n, row in enumerate(rows)], state=state)
    assert form.twins(round, form.sketches(round.updates)) == [None, None, 3, 2]


def test_real_devices_with_unlike_sensors_stay_but_label_flippers_do_not(fedrange_run):
    generator, lines = np.random.default_rng(0), ["device,label," + ",".join("abcdefghijkl")]
    centres, offsets = 0.8 * generator.normal(size=(4, 12)), generator.normal(size=(3, 12))
    for device in range(15):
        for label in generator.choice(4, 300, p=generator.dirichlet([6, 2, 2, 2])):
            noise = generator.normal(size=12) * (2.5 if device % 3 == 0 else 1)
            lines.append(
                f"d{device},c{label},"
                + ",".join(map(str, centres[label] + offsets[device % 3] / 2 + noise))
            )
    Path("fleet.csv").write_text("\n".join(lines))
    scenario = {
        "rounds": 20,
        "data": {"path": "fleet.csv", "device": "device"},
        "train": {"lr": 1e-3},
    }
    assert fedrange_run(scenario).expelled == []
    attacked = fedrange_run(
        scenario, {"attackers.bad": {"attack": "label-flip", "devices": [1, 5, 7]}}
    )
    assert attacked.expelled == [1, 5, 7]
