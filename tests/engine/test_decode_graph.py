"""A model's step as one graph: its results, its memory and its cost to the host."""

import numpy as np
import pytest

import vkgemm as vg
from tests.support.driver_faults import replaced
from tests.support.views import assert_same, small_integers
from vkgemm._engine.executor import Derived
from vkgemm._oracle import reference, small
from vkgemm._plan.paths import path_rejection
from vkgemm._runtime import stream
from vkgemm._weights.samples import random_weights

WIDTH, HEADS, TOKENS = 64, 2, 5
TABLE, QKV, GATE_UP = (random_weights("Q8_0", (n * WIDTH, WIDTH), n, size=0.15) for n in (1, 3, 2))
GAIN = np.linspace(0.5, 1.5, WIDTH, dtype=np.float32)


def split_heads(qkv):
    return qkv.reshape(1, -1, 3, HEADS, WIDTH // HEADS).transpose(2, 0, 3, 1, 4)


def layer(x, position, cache, gain, qkv, gate_up):
    q, k, v = split_heads(vg.linear(vg.rms_norm(x, gain), qkv))
    q = vg.rope(q, position)
    cache.append(vg.rope(k, position), v)
    x = vg.add(x, vg.attention(q, cache.k, cache.v, kv_lengths=cache.lengths, path="plain").reshape(1, WIDTH))
    both = vg.linear(x, gate_up)
    return vg.add(x, vg.swiglu(both[:, :WIDTH], both[:, WIDTH:]))


def expected_logits(ids):
    x, positions = small.embedding(TABLE, ids), np.arange(len(ids))
    q, k, v = split_heads(reference.linear(small.rms_norm(x, GAIN), QKV))
    mixed, _ = reference.attention(small.rope(q, positions), small.rope(k, positions), v, causal=True)
    x = x + mixed.transpose(0, 2, 1, 3).reshape(x.shape)
    return reference.linear(x + small.swiglu(*np.split(reference.linear(x, GATE_UP), 2, axis=-1)), TABLE)


def test_one_capture_decodes_token_after_token(device):
    table, *weights = (vg.asarray(w, device=device) for w in (TABLE, GAIN, QKV, GATE_UP))
    cache = vg.KVCache(1, HEADS, TOKENS, WIDTH // HEADS, device=device)
    token, position = vg.asarray([3], device=device), vg.zeros(1, np.int32, device=device)
    with device.capture() as graph:
        logits = vg.linear(layer(vg.embedding(table, token), position, cache, *weights), table)
        vg.argmax(logits, out=token)
        vg.add(position, 1, out=position)
    ids, rows = [], []
    for _ in range(TOKENS):
        ids.append(int(token.numpy()[0]))
        graph.replay()
        rows.append(logits.numpy()[0])
    assert len(set(ids)) > 1  # or else the positions would not matter
    assert ids[1:] == [row.argmax() for row in rows[:-1]]
    assert reference.row_error(rows, expected_logits(ids)) < 5e-3
    assert position.numpy() == cache.lengths.numpy() == TOKENS


def test_memory_does_not_grow_with_the_number_of_layers(device):
    weights = [vg.asarray(w, device=device) for w in (GAIN, QKV, GATE_UP)]
    cache = vg.KVCache(1, HEADS, TOKENS, WIDTH // HEADS, device=device)
    start, position = vg.zeros((1, WIDTH), device=device), vg.zeros(1, np.int32, device=device)

    def temporary_bytes(layers):
        with device.capture() as graph:
            x = start
            for _ in range(layers):
                x = layer(x, position, cache, *weights)
        held = device.memory().in_use
        del graph, x
        return held - device.memory().in_use

    assert temporary_bytes(40) == temporary_bytes(2) > 0


def test_a_replay_is_one_submission_of_bounded_batches(device, monkeypatch):
    monkeypatch.setattr(stream, "GRAPH_BATCH_US", 1.0)
    counter, dispatches = vg.zeros(1, np.int32, device=device), 2 * stream.MOST_IN_FLIGHT
    with device.capture() as graph:
        for _ in range(dispatches):
            vg.add(counter, 1, out=counter)
    device.synchronize()
    batches = []

    def counted(real, queue, count, *rest):
        batches.append(count)
        return real(queue, count, *rest)

    with replaced("vkQueueSubmit", counted):
        graph.replay()
        counter.copy_from([1000])  # goes with the next replay, ahead of it
        graph.replay()
    assert batches == [dispatches + 1, dispatches + 2]
    assert counter.numpy() == 1000 + dispatches


@pytest.mark.parametrize("trained", [False, True])
def test_a_replay_looks_at_its_weights_only_after_one_is_written(device, monkeypatch, trained):
    if reason := path_rejection("coopmat", device.caps):
        pytest.skip(reason)
    values, weights = small_integers((3, 16)), small_integers((16, 16), seed=1)
    x, w = vg.asarray(values, np.float16, device=device), vg.asarray(weights, device=device)
    with device.capture() as graph:
        y = vg.linear(x, w, out_dtype=np.float32, path="coopmat")
        if trained:
            vg.add(w, w, out=w)
    graph.replay()
    refresh, looks = Derived.refresh, []
    monkeypatch.setattr(Derived, "refresh", lambda *arguments: looks.append(refresh(*arguments)))
    for _ in range(20):  # doubled this often, the weights would overflow float16 with their first exponents
        x.copy_from(-values)
        graph.replay()
    assert not looks
    assert_same(y, -values @ weights.T * np.float32(2**20 if trained else 1))
    w.copy_from(weights * 2.0**40)
    graph.replay()
    assert len(looks) == (0 if trained else 1)
    assert_same(y, -values @ weights.T * np.float32(2.0**40))
