"""The stages of ternary and the baselines, and the wire format as the protos describe it."""

import hashlib
import itertools
import json
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aggregator_service.broadcast import Broadcast, Lineage
from device_service.replicas import Replicas
from fedrange.algorithms.baselines import QSGD, SignSGD, TopK
from fedrange.algorithms.ternary import Ternary
from fedrange.codecs import golomb
from fedrange.codecs.changes import add_change, checksum
from fedrange.codecs.chunks import CHUNK_ENTRIES
from fedrange.codecs.messages import decode_update, encode_updates
from fedrange.codecs.vectors import codec_vectors
from fedrange.models.flat import CPU
from fedrange.state import State
from fedrange.v1.aggregator_pb2 import ParticipateResponse
from fedrange.v1.round_pb2 import BASE_FIRST, BASE_HELD, RoundId, UpdatePart

from helpers import REPOSITORY, layout_of, update_of

LAYOUT = layout_of((10, 3), (10,), (40, 50))
STORED_VECTORS = json.loads((REPOSITORY / "proto/vectors.json").read_text())


def through(algorithm, weights, layout=LAYOUT, number=1):
    parts = encode_updates([update_of(weights)], algorithm, layout, RoundId(round=number))[0]
    return decode_update(0, parts, layout).dense()


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=6), st.floats(0, 1), st.integers(0, 99))
def test_tensorwise_indices_come_back(sizes, density, seed):
    bounds, generator = np.cumsum([0, *sizes]), np.random.default_rng(seed)
    chances = (density ** generator.uniform(0, 4, len(sizes))).repeat(sizes)
    indices = np.flatnonzero(generator.random(bounds[-1]) < chances)
    assert np.array_equal(
        golomb.decode_tensorwise(golomb.encode_tensorwise(indices, bounds), bounds), indices
    )


def test_tensorwise_indices_are_within_a_few_percent_of_their_entropy():
    sizes, chances = np.array([2000, 200_000]), np.array([0.2, 0.003])
    indices = np.flatnonzero(np.random.default_rng(0).random(sizes.sum()) < chances.repeat(sizes))
    bits = -sizes @ (chances * np.log2(chances) + (1 - chances) * np.log2(1 - chances))
    size = golomb.encode_tensorwise(indices, np.cumsum([0, *sizes])).ByteSize()
    assert size < 1.06 * bits / 8 < 0.9 * golomb.encode(indices).ByteSize()


def test_ternary_sends_signs_of_the_largest_with_one_magnitude_a_tensor():
    weights = torch.randn(LAYOUT.size)
    sent = through(Ternary(balance=0), weights)
    assert set(sent.nonzero()[:, 0].tolist()) == set(weights.abs().topk(100).indices.tolist())
    for own, exact in zip(sent.split(LAYOUT.sizes), weights.split(LAYOUT.sizes), strict=True):
        expected = exact[own != 0].sign() * exact[own != 0].abs().mean()
        torch.testing.assert_close(own[own != 0], expected, rtol=2**-8, atol=0)


@pytest.mark.parametrize(("number", "entries"), [(10, 100), (20, 800), (500, 1200)])
def test_ternary_messages_grow_after_the_warm_rounds(number, entries):
    algorithm = Ternary(warm_rounds=10, growth=12)
    assert through(algorithm, torch.randn(LAYOUT.size), number=number).count_nonzero() == entries
    assert algorithm.max_entries(LAYOUT) == 1200


@pytest.mark.parametrize(("pullback", "least", "most"), [(0.25, -0.1, 0.3), (0, 0.8, 1.2)])
def test_the_aggregator_takes_back_an_early_step_that_devices_do_not_renew(pullback, least, most):
    algorithm, memory = Ternary(momentum=0, boost=1, warm_rounds=10, pullback=pullback), {}
    (early, later), weights = torch.randn(2, LAYOUT.size), torch.zeros(LAYOUT.size)
    for number, change in enumerate([early] + [0 * later] * 9 + [later, -later] * 15, start=1):
        chunks = algorithm.encode_change(change, memory, LAYOUT, RoundId(round=number))
        add_change(weights, chunks, LAYOUT)
    assert least < weights @ early / (early @ early) < most


def test_the_aggregator_sends_later_what_it_cannot_send_now():
    algorithm, memory = Ternary(momentum=0), {}
    change, sent = torch.randn(LAYOUT.size), torch.zeros(LAYOUT.size)
    for share in [1] + [0] * 59:
        add_change(sent, algorithm.encode_change(share * change, memory, LAYOUT, RoundId()), LAYOUT)
    assert (sent - change).norm() < 0.01 * change.norm()


def test_qsgd_is_unbiased_and_within_a_level():
    weights = torch.randn(LAYOUT.size)
    draws = torch.stack([through(QSGD(bits=3), weights, number=n) for n in range(200)])
    assert (draws - weights).abs().max() < 1.02 * weights.abs().max() / 3
    assert (draws.mean(dim=0) - weights).norm() < 0.12 * (draws[0] - weights).norm()


def test_signsgd_does_not_push_unused_weights_one_way():
    weights = torch.cat([torch.randn(1040), torch.zeros(1000)])
    sent = through(SignSGD(), weights)
    assert torch.equal(sent[:1040].sign(), weights[:1040].sign())
    assert abs(sent[1040:].sign().mean()) < 0.1


@pytest.mark.parametrize("algorithm", [Ternary(up=0.9), QSGD(), SignSGD(), TopK(sparsity=0.1)])
def test_vectors_longer_than_a_chunk_and_all_zero_ones_come_through(algorithm):
    layout = layout_of((3, CHUNK_ENTRIES + 1), (0,), (5,))
    weights = torch.randn(layout.size)
    assert torch.cosine_similarity(through(algorithm, weights, layout), weights, dim=0) > 0.75
    assert through(algorithm, torch.zeros(layout.size), layout).abs().max() < 1e-20


def history(rounds):
    state = State(weights=torch.randn(LAYOUT.size))
    states, lineage = [state], Lineage.begin(state)
    for _ in range(rounds):
        chunks = Ternary().encode_change(torch.randn(LAYOUT.size), {}, LAYOUT, RoundId())
        states.append(
            state := replace(state, weights=add_change(state.weights.clone(), chunks, LAYOUT))
        )
        lineage = lineage.then(chunks, state)
    return states, Broadcast(RoundId(step=rounds + 1), state, lineage)


def parts_of(download):
    return [ParticipateResponse.FromString(message).state for message, _ in download.messages]


@pytest.mark.parametrize("rounds", [0, 5, 60])
def test_a_device_catches_up_exactly_and_never_dearer_than_by_the_weights(rounds):
    states, broadcast = history(rounds)
    bases = set()
    for held in [None, *states]:
        replicas = Replicas(states[0], LAYOUT, CPU)
        if held:
            replicas.receive(0, parts_of(Broadcast(RoundId(), held, Lineage.begin(held)).whole))
        download = broadcast.for_holder_of(replicas.holds(0))
        assert torch.equal(replicas.receive(0, parts_of(download)).weights, states[-1].weights)
        assert download.size <= broadcast.whole.size
        bases.add(parts_of(download)[0].base)
    assert bases == {BASE_HELD, 0 if rounds == 60 else BASE_FIRST}


def test_a_copy_that_differs_in_one_bit_is_noticed():
    states, broadcast = history(3)
    wrong = states[0].weights.clone()
    untouched = (states[-1].weights == wrong).nonzero()[0]
    wrong[untouched] = wrong[untouched].nextafter(torch.tensor(9.0))
    replicas = Replicas(State(weights=wrong), LAYOUT, CPU)
    assert replicas.receive(0, parts_of(broadcast.for_holder_of(0))) is None
    assert checksum(replicas.receive(0, parts_of(broadcast.whole))) == broadcast.checksum


def test_the_published_vectors_still_hold():
    for fresh, stored in zip(codec_vectors(), STORED_VECTORS, strict=True):
        assert fresh["update_part_hex"] == stored["update_part_hex"]
        weights = stored["input"]["weights"]
        digest = hashlib.blake2b(struct.pack(f"<{len(weights)}f", *weights), digest_size=8)
        assert digest.digest()[::-1].hex() == stored["checksum_of_input_weights"]


def bits_of(content):
    return (byte >> place & 1 for byte in content for place in range(7, -1, -1))


def number(bits, width):
    return sum(bit << (width - 1 - n) for n, bit in enumerate(itertools.islice(bits, width)))


@pytest.mark.parametrize("case", STORED_VECTORS[3:], ids=lambda case: case["algorithm"]["name"])
def test_a_decoder_written_from_the_protos_comments_agrees(case):
    *index_chunks, values = UpdatePart.FromString(bytes.fromhex(case["update_part_hex"])).chunks
    counts = sizes = [int(np.prod(shape)) for shape in case["shapes"]]
    if index_chunks:
        code, indices = index_chunks[0].tensorwise, []
        counts, quotients, remainders = (
            code.counts,
            bits_of(code.quotients),
            bits_of(code.remainders),
        )
        for start, size, count in zip(np.cumsum([0, *sizes]), sizes, counts, strict=False):
            index = start - 1
            for _ in range(count):
                width = max(0, int(np.log2(max(1, 23 * size // (24 * count)))))
                quotient = sum(itertools.takewhile(bool, quotients))
                indices.append(index := index + (quotient << width) + number(remainders, width) + 1)
        assert indices == case["decoded_indices"]
    levels, decoded = values.levels, []
    scales, codes = iter(struct.iter_unpack("2s", levels.scales)), bits_of(levels.codes)
    for count in filter(None, counts):
        (scale,) = struct.unpack("<f", b"\0\0" + next(scales)[0])
        for _ in range(count):
            sign, level = 2 * next(codes) - 1, number(codes, levels.level_bits)
            decoded.append(
                sign * scale * (level / (2**levels.level_bits - 1) if levels.level_bits else 1)
            )
    assert decoded == pytest.approx(case["decoded"]["weights"], rel=1e-6)
