"""Device classes, the byte table and costs, on real services."""

from collections import Counter
from pathlib import Path

import pytest

import fedrange
from fedrange.report.page import write_report
from fedrange.scenario.classes import Link
from fedrange.scenario.load import load_scenario
from fedrange.storage import load_tree

from helpers import SMALL, assert_table_adds_up, plugin, traffic

CLASSES = {
    "=meter<b>": {
        "devices": [0, 1],
        "link": "nb-iot",
        "examples_per_second": 10,
        "price_per_mb": 2.0,
        "joules_per_mb": 100,
        "training_watts": 0.5,
    },
    "hub": {"link": "wifi", "dropout": 0.3},
}


def test_bytes_time_money_and_energy_agree_everywhere(start):
    fleet = start({"classes": CLASSES, "rounds": 4, "network.tls": True, "target.accuracy": 0.5})
    records = [fleet.step() for _ in range(3)]
    series = 'fedrange_class_bytes_total{class="hub",direction="down",layer="socket"}'
    assert fleet.metrics()[series] == sum(record.classes["hub"].bytes.down for record in records)
    result = fleet.finish()
    assert_table_adds_up(result)
    assert sum(used.bytes.up for used in result.classes.values()) == result.bytes.up
    assert result.bytes.payload_up < result.bytes.up < result.bytes.raw_up / 5

    rows = [row for row in traffic(result) if row["step"] == "2" and row["device"] in "01"]
    assert {row["class"] for row in rows} == {"'=meter<b>"}
    by_hand = [
        (8 * int(row["socket_down"]) / 26e3 + 8 * int(row["socket_up"]) / 62e3) * 1500 / 1448
        + 2 * 1.6
        + 216 / 10
        for row in rows
    ]
    assert result.history[1].modelled_seconds == pytest.approx(max(by_hand), rel=0.005)

    offline = [row for row in traffic(result) if row["outcome"] == "offline"]
    assert len(offline) == result.offline > 0
    assert {(row["class"], row["payload_down"]) for row in offline} == {("hub", "0")}

    cost = result.costs()["=meter<b>"]
    assert result.history[cost.rounds - 1].accuracy >= 0.5 > result.history[0].accuracy
    assert cost.money == pytest.approx(2 * cost.billed_bytes / 1e6)
    assert cost.joules == pytest.approx(50 * cost.money + 0.5 * 21.6 * cost.rounds, rel=0.005)
    assert result.costs()["hub"].money is None
    assert result.costs(1.0) is None
    write_report([result.folder], Path("report.html"))
    page = Path("report.html").read_text()
    assert "=meter&lt;b&gt;" in page
    assert "Joules (modelled)" in page


def test_stragglers_miss_a_virtual_deadline_by_the_seed_and_still_pay(run):
    slow = {"share": 0.5, "examples_per_second": 10, "jitter": 0.5}
    settings = {"classes": {"slow": slow, "fast": {}}, "devices.deadline": 22, "rounds": 5}
    first, second = (run(settings | {"devices.hosts": hosts}) for hosts in (1, 3))
    assert first.model_sha256 == second.model_sha256
    assert 0 < first.late < 15
    assert not first.rejected
    for row in traffic(first):
        if row["outcome"]:
            assert (row["outcome"] == "late") == (float(row["modelled_seconds"]) > 22)
            assert int(row["payload_up"]) > 0
    assert {record.modelled_seconds for record in first.history if record.late} == {22}


def test_paced_sockets_are_no_faster_than_their_links_and_stragglers_are_left_behind(run):
    classes = {
        "stuck": {"devices": [0], "down_kbps": 10},
        "rest": {"down_kbps": 1000, "rtt_ms": 100},
    }
    result = run({"classes": classes, "network.paced": True, "devices.deadline": 3, "rounds": 2})
    assert [0 in record.late for record in result.history] == [True, True]
    assert not result.rejected
    row = next(row for row in traffic(result) if row["device"] == "0")
    assert int(row["socket_down"]) < 3 * 10_000 / 8 + 1000
    unhindered = run({"classes.all-alike": classes["rest"], "network.paced": True, "rounds": 2})
    assert unhindered.history[1].seconds > 0.98 * unhindered.history[1].modelled_seconds > 0.5


def test_a_run_can_stop_at_its_target(run):
    result = run({"rounds": 30, "target": {"accuracy": 0.7, "stop": True}})
    assert [record.accuracy >= 0.7 for record in result.history[-2:]] == [False, True]
    assert (result.status, result.costs()["all"].rounds) == ("completed", result.rounds)


@pytest.mark.parametrize("name", ["ternary", "top-k", "qsgd", "signsgd"])
def test_every_algorithm_learns_on_far_fewer_bytes(run, name):
    result = run({"algorithm.name": name, "model.name": "mlp", "rounds": 12, "train.lr": 3e-3})
    assert result.accuracy > 0.75
    assert not result.rejected
    assert result.bytes.up < result.bytes.raw_up / (100 if name == "ternary" else 7)
    assert (result.bytes.down < result.bytes.raw_down / 25) == (name in ("ternary", "signsgd"))
    assert not list(result.folder.glob("checkpoints/*/device-*"))


def test_ternary_resumes_on_other_hosts_to_the_same_model_and_table(run, start):
    settings = {
        "algorithm.name": "ternary",
        "model.name": plugin("Awkward"),
        "rounds": 8,
        "devices": {"fraction": 0.7, "hosts": 1},
        "aggregator": {"recovery": "rollback", "keep_every": 2},
        "detector": {"name": plugin("Scripted"), "expel": [1, 2], "at": 5, "since": 4},
    }
    fleet = start(settings)
    fleet.step(3)
    fleet.close()
    scenario = fleet.folder / "scenario.toml"
    scenario.write_text(scenario.read_text().replace("hosts = 1", "hosts = 3"))
    resumed, unbroken = fedrange.resume(fleet.folder), run(settings)
    assert resumed.attempts > 1
    assert resumed.model_sha256 == unbroken.model_sha256
    assert_table_adds_up(resumed)
    outcomes = [
        Counter(
            (row["step"], row["device"], row["outcome"]) for row in traffic(one) if row["outcome"]
        )
        for one in (resumed, unbroken)
    ]
    assert outcomes[0] == outcomes[1]


def test_an_expelled_devices_poison_does_not_linger_in_the_aggregators_residual(run):
    settings = {
        "algorithm.name": "ternary",
        "model.name": "mlp",
        "rounds": 3,
        "attackers.loud": {"attack": "gaussian", "devices": [0], "deviation": 1e6},
        "detector": {"name": plugin("Scripted"), "expel": [0], "at": 2},
        "aggregator": {"recovery": "continue"},
    }
    result = run(settings | {"algorithm.up": 0.5})
    newest = max(result.folder.glob("checkpoints/aggregator/step-*"))
    memory = load_tree(newest)["state"]["progress"]["algorithm_memory"]
    assert memory["residual"].abs().max() < 100


def test_a_device_whose_first_model_differs_gets_the_weights_and_the_run_goes_on(run):
    result = run({"algorithm.name": "ternary", "model.name": plugin("unseeded")})
    first, second = result.history[:2]
    weights = second.bytes.raw_down / second.participants
    # Not every device need fetch them, since a host's devices share a copy.
    assert first.bytes.payload_down > weights > second.bytes.payload_down


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes.a.share": 0.5}, "come to 3 of 6 devices"),
        ({"classes": {"a": {"link": "4g"}, "b": {"link": "4g"}}}, "classes.b needs a share"),
        ({"classes.a.devices": [6]}, "id up to 5"),
        ({"classes.link": "4g"}, r"as in \[classes.meter\]"),
        ({"classes.a.link": "5g"}, "nb-iot"),
        ({"classes.a.dropout": 20}, "write 20% as 0.2"),
        ({"network.paced": True}, "needs a device class"),
        ({"target.accuracy": 97}, "write 20% as 0.2"),
    ],
)
def test_classes_that_cannot_be_are_refused(changes, message):
    with pytest.raises(fedrange.BadInput, match=message):
        load_scenario(SMALL, changes)


def test_a_profiles_figures_can_be_replaced_and_thirds_fill_the_fleet():
    thirds = {name: {"share": 0.333, "link": "nb-iot", "up_kbps": 17} for name in "abc"}
    scenario = load_scenario(SMALL, {"classes": thirds, "devices.count": 100})
    assert scenario.classes["a"].profile == Link(26, 17, 1600)
