"""Evaluates, scores and records each round. Nothing that decides a round reads from here."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch

from aggregator_service import ledger
from aggregator_service.conditions import Conditions
from aggregator_service.ledger import Traffic
from aggregator_service.progress import Progress
from aggregator_service.relay import Account
from fedrange.atomic import write_atomically
from fedrange.bundles import AggregatorBundle
from fedrange.data.examples import Examples
from fedrange.results import summary as records
from fedrange.results.checkpoints import Checkpoint, Checkpoints, write_summary
from fedrange.results.folder import RunFolder
from fedrange.results.tally import Tally, detection
from fedrange.results.versions import versions
from fedrange.service import Context
from fedrange.state import State
from fedrange.training.choose import torch_device
from fedrange.training.evaluate import accuracy, macro_f1, predict, share_right
from fedrange.v1.round_pb2 import RoundId

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What happened in a round."""

    round_id: RoundId
    state: State
    """The model that it made, before any recovery."""
    rejected: Counter[str]
    verdicts: list[records.DeviceVerdict] | None
    notes: dict[str, dict[str, float]]
    recovered_to: int | None
    seconds: float
    traffic: Traffic

    def devices(self, *fates: str) -> list[int]:
        return sorted(d for d, fate in self.traffic.outcomes.items() if fate in fates)


@dataclass(frozen=True)
class Scores:
    accuracy: float
    macro_f1: float
    successes: dict[str, float]
    """By coalition."""

    def fields(self) -> dict[str, Any]:
        asr = max(self.successes.values(), default=None)
        return {"accuracy": self.accuracy, "macro_f1": self.macro_f1, "asr": asr}


class Scorer:
    """Its methods run on the compute thread."""

    def __init__(
        self, context: Context[AggregatorBundle], data: dict[str, Examples], conditions: Conditions
    ) -> None:
        self._conditions = conditions
        self._bundle = bundle = context.bundle
        self._monitor = context.monitor
        self._folder = RunFolder(context.out)
        self._checkpoints = Checkpoints(self._folder)
        self._launched = self._checkpoints.take_launch_time()
        self._model = bundle.model.build(torch_device(bundle.train))
        self._test = data["test"].to(self._model.device)
        self._goals = {
            name: data[f"goal/{name}"].to(self._model.device)
            for name in bundle.coalitions
            if f"goal/{name}" in data
        }
        self._tally = Tally()
        self._unbooked: dict[int, Account] = {}  # of a round that was cut short
        last_rows = 0, ledger.HEADER
        self.resumed: Progress | None = None
        self.last_round: records.RoundRecord | None = None
        present = set(bundle.devices)
        self.summary = records.Summary(
            status="interrupted",
            class_sizes={n: len(present.intersection(d)) for n, d in bundle.class_members.items()},
            target_accuracy=bundle.target.accuracy,
        )
        if checkpoint := self._checkpoints.latest(bundle.run):
            self._checkpoints.restore_lines(checkpoint)
            self._tally = Tally(**checkpoint.state["tally"])
            self._unbooked = {
                d: Account(a) for d, a in checkpoint.state.get("unbooked", {}).items()
            }
            last_rows = checkpoint.traffic if any(checkpoint.traffic) else last_rows
            self.resumed = Progress.from_tree(checkpoint.state["progress"])
            self.summary = checkpoint.summary
        self._table_length = self._checkpoints.write_traffic(*last_rows)
        self._earlier = self.summary  # of the sittings before this one
        self._update_summary(versions=versions(self._model.device, bundle.train.threads))

    def note_fleet_ready(self) -> None:
        startup = self._earlier.seconds.startup or time.time() - self._launched
        self._update_summary(seconds=records.Seconds(startup=startup))

    def record(self, outcome: Outcome, progress: Progress) -> None:
        bundle, before, round_id = self._bundle, self.summary, outcome.round_id
        with self._monitor.phase("evaluate"):
            scores = self._evaluate(outcome.state)
        booking = self._book(outcome.traffic)
        record = records.RoundRecord(
            step=round_id.step,
            attempt=round_id.attempt,
            round=round_id.round,
            **scores.fields(),
            coalition_asr=scores.successes,
            coalition_notes=outcome.notes,
            seconds=outcome.seconds,
            bytes=booking.total,
            participants=len(outcome.traffic.outcomes),
            rejected=outcome.rejected,
            missing=outcome.devices("missing"),
            held=outcome.devices("held"),
            expelled=outcome.devices("expelled"),
            recovered_to=outcome.recovered_to,
            offline=outcome.devices("offline"),
            late=outcome.devices("late"),
            classes=booking.classes,
            modelled_seconds=booking.modelled_seconds,
        )
        judged = outcome.devices("rejected", "held", "expelled", "used")
        self._tally.count(bundle.coalitions, round_id.round, judged, set(outcome.devices("used")))
        if outcome.recovered_to is not None:  # the summary is of the model that survives
            scores = self._evaluate(progress.state)
        self.last_round = record
        self._update_summary(
            rounds=progress.round,
            rounds_run=progress.step,
            attempts=progress.attempt,
            **scores.fields(),
            detection=detection(bundle.coalitions, bundle.devices, progress.expelled),
            screening=self._tally.screening(progress.expelled),
            expelled=sorted(progress.expelled),
            unrecovered=progress.unrecovered,
            rejected=dict(Counter(before.rejected) + outcome.rejected),
            missing=before.missing + len(record.missing),
            offline=before.offline + len(record.offline),
            late=before.late + len(record.late),
            coalitions=self._coalition_results(scores.successes, progress.expelled),
        )
        lines = {self._folder.rounds.name: record.model_dump_json()}
        if outcome.verdicts is not None:
            lines[self._folder.verdicts.name] = records.VerdictRecord(
                step=record.step,
                attempt=record.attempt,
                round=record.round,
                verdicts=outcome.verdicts,
            ).model_dump_json()
        state = {"progress": progress.to_tree(), "tally": vars(self._tally)}
        table = self._table_length, booking.rows
        # Before the commit, so that whoever sees the round also finds it in the log.
        log.info(
            "attempt %d, round %d: accuracy %.4f", record.attempt, record.round, record.accuracy
        )
        with self._monitor.phase("checkpoint"):
            self._checkpoints.commit(Checkpoint(bundle.run, state, self.summary, lines, table))
        self._table_length += len(booking.rows.encode())

    def complete(self, state: State, accounts: dict[int, Account]) -> None:
        self._checkpoints.write_traffic(self._table_length, self._book(Traffic(accounts)).rows)
        self._model.load(state)
        tensors = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self._model.module.state_dict().items()
        }
        content = safetensors.torch.save(tensors)
        write_atomically(self._folder.model, content)
        digest = hashlib.sha256(content).hexdigest()
        self._update_summary(status="completed", model_sha256=digest)
        write_summary(self._folder, self.summary)

    def stop(self, error: str | None, accounts: dict[int, Account]) -> None:
        """Keep the bytes and the time of the round that was cut short: they were spent too."""
        self._update_summary(bytes=self.summary.bytes + ledger.total_of(accounts.values()))
        if checkpoint := self._checkpoints.latest(self._bundle.run):
            spent = {"bytes": self.summary.bytes, "seconds": self.summary.seconds}
            self.summary = checkpoint.summary.model_copy(update=spent)
            unbooked = {d: dict(a) for d, a in self._with_unbooked(accounts).items()}
            state = checkpoint.state | {"unbooked": unbooked}
            self._checkpoints.save(replace(checkpoint, summary=self.summary, state=state))
        status = "interrupted" if error is None else "failed"
        write_summary(
            self._folder, self.summary.model_copy(update={"status": status, "error": error})
        )

    def _book(self, traffic: Traffic) -> ledger.Booking:
        before, new = self.summary, ledger.total_of(traffic.accounts.values())
        traffic = replace(traffic, accounts=self._with_unbooked(traffic.accounts))
        booking = ledger.book(traffic, self._conditions, self._bundle.round_deadline)
        self._unbooked, seconds = {}, booking.modelled_seconds
        self._update_summary(
            bytes=before.bytes + new,
            classes=records.add_usage(before.classes, booking.classes),
            modelled_seconds=None if seconds is None else seconds + (before.modelled_seconds or 0),
        )
        return booking

    def _with_unbooked(self, accounts: Mapping[int, Account]) -> dict[int, Account]:
        earlier = {d: old + accounts.get(d, Account()) for d, old in self._unbooked.items()}
        return {**accounts, **earlier}

    def _evaluate(self, state: State) -> Scores:
        self._model.load(state)
        successes = {name: accuracy(self._model, goal) for name, goal in self._goals.items()}
        predicted, labels = predict(self._model, self._test), self._test.labels
        return Scores(share_right(predicted, labels), macro_f1(predicted, labels), successes)

    def _coalition_results(
        self, successes: dict[str, float], expelled: set[int]
    ) -> dict[str, records.CoalitionResult]:
        return {
            name: records.CoalitionResult(
                attack=truth.settings.attack,
                devices=truth.devices,
                absent=truth.settings.absent,
                expelled=len(expelled.intersection(truth.devices)),
                asr=successes.get(name),
            )
            for name, truth in self._bundle.coalitions.items()
        }

    def _update_summary(self, **fields: object) -> None:
        summary = self.summary.model_copy(update=fields)
        total = self._earlier.seconds.total + time.time() - self._launched
        seconds = records.Seconds(startup=summary.seconds.startup, total=total)
        self.summary = summary.model_copy(update={"seconds": seconds})
