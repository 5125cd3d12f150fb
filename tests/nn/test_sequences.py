"""Packed sequences and the transformer's decoder. tests/parity compares them with PyTorch."""

import pickle

import pytest

import aiograd as ag
from aiograd import nn
from aiograd.nn.utils import rnn


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU])
def test_a_packed_batch_gives_what_each_sequence_gives_alone(kind):
    layer = kind(2, 3, 2, bidirectional=True).double()
    sequences, start = [ag.randn(length, 2).double() for length in (2, 4, 1, 4)], ag.randn(4, 4, 3).double()
    output, end = layer(rnn.pack_sequence(sequences, enforce_sorted=False), start)
    for at, (sequence, found) in enumerate(zip(sequences, rnn.unpack_sequence(output), strict=True)):
        alone, alone_end = layer(sequence, start[:, at])
        assert ag.allclose(found, alone) and ag.allclose(end[:, at], alone_end)


def test_a_packed_sequence_converts_and_pickles():
    packed = rnn.pack_sequence([ag.ones(1), ag.zeros(2)], enforce_sorted=False)
    moved = pickle.loads(pickle.dumps(packed.to("cpu:1", ag.float64)))
    assert packed.float() is packed and moved.data.dtype == ag.float64 and moved.sorted_indices.dtype == ag.int64
    assert [each.tolist() for each in rnn.unpack_sequence(moved)] == [[1], [0, 0]]


def test_what_does_not_fit_is_refused():
    with pytest.raises(RuntimeError, match="from 1 to 3"):
        rnn.pack_padded_sequence(ag.ones(3, 2), [4, 1])
    with pytest.raises(RuntimeError, match="never rise"):
        nn.GRU(1, 1)(rnn.PackedSequence(ag.ones(3, 1), ag.tensor([1, 2])))
    with pytest.raises(RuntimeError, match="no gradient"):
        rnn.pad_sequence([ag.tensor([1]), ag.ones(2, requires_grad=True)])


def test_a_captured_layer_follows_the_lengths():
    layer = nn.GRU(1, 2)
    captured = ag.capture(layer)
    for lengths in ([3, 2, 1], [3, 2, 1], [3, 2, 1], [4, 1, 1], [3, 3]):
        packed = rnn.pack_sequence([ag.randn(length, 1) for length in lengths])
        assert ag.allclose(captured(packed)[1], layer(packed)[1])


def test_a_causal_decoder_does_not_see_later_targets():
    model, source, target = nn.Transformer(4, 2, 1, 1, 4, 0.0), ag.randn(3, 4), ag.randn(5, 4)
    output = model(source, target, tgt_is_causal=True)
    assert ag.allclose(output, model(source, target, tgt_mask=model.generate_square_subsequent_mask(5)))
    assert ag.allclose(output[:2], model(source, target[:2], tgt_is_causal=True), atol=1e-4)
