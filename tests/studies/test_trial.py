"""What the studies measure with, against plain torch."""

import math

import numpy as np
import pytest
import torch

from normprobe import NormProbeError
from normprobe.record import MODEL
from normprobe.studies import Recipe, Trial
from normprobe.studies.corpus import LENGTH, Corpus
from normprobe.studies.readings import W2, by_block, damage, stack_gradients
from normprobe.studies.trial import SCALES

# Each byte tells its own position, modulo 100.
COUNTING = "".join(map(chr, range(100))) * 20


def test_each_stack_gets_its_objective():
    corpus = Corpus(COUNTING)
    pair = next(corpus.batches("encoder-decoder", 4, seed=0))
    assert torch.equal(pair.targets, (pair.tokens + 1) % 100)
    assert torch.equal(pair.tokens, (pair.source + LENGTH) % 100)
    masked = next(corpus.batches("encoder", 4, seed=0))
    hidden = masked.tokens == 255
    assert hidden.sum(1).tolist() == [5] * 4
    assert torch.equal(masked.tokens.where(~hidden, masked.targets), pair.source)
    assert (masked.targets[~hidden] < 0).all()
    assert corpus.unigram_loss(pair) == pytest.approx(math.log(100), abs=0.1)


def test_held_out_text_is_never_trained_on():
    corpus = Corpus("a" * 900 + "b" * 100)
    for held_out, letter in ((False, "a"), (True, "b")):
        batch = next(corpus.batches("decoder", 500, seed=0, held_out=held_out))
        assert batch.targets.unique().tolist() == [ord(letter)]


def test_a_short_text_is_refused():
    with pytest.raises(NormProbeError, match="has 5 tokens"):
        Corpus("short")


def test_the_gradient_profile_is_that_of_autograd():
    trial = Trial(0, SCALES["toy"])
    model = trial.model("post-ln", 18, 128, stack="encoder-decoder").double()
    trial.batch(model).loss(model).backward()
    for name, measured in stack_gradients("post-ln", trial).items():
        expected = [block.get_parameter(W2).grad.norm() for block in getattr(model, name).blocks]
        np.testing.assert_allclose(measured, expected, rtol=1e-4)


def test_a_missing_reading_is_an_error_and_not_a_number():
    trial = Trial(0, SCALES["toy"])
    with pytest.raises(LookupError, match="no norm_in_rms"):
        by_block(trial.snapshot(trial.model("pre-ln")), "norm_in_rms", "ffn.post_norm")


def test_the_rate_warms_up_and_stays():
    trial = Trial(0)
    run = trial.train(trial.model("pre-ln", 1, 8), Recipe(6, 0.01, warm_up=4))
    rates = run.table("lr").series(MODEL)[1]
    np.testing.assert_allclose(rates, [0.0025, 0.005, 0.0075, 0.01, 0.01, 0.01], rtol=1e-6)


def test_skipping_a_block_equals_deleting_it():
    trial = Trial(0, SCALES["toy"])
    model = trial.model("pre-ln")
    intact, (rise,) = trial.gain(model), damage(trial, model, [[1]])
    del model.decoder.blocks[1]
    assert rise == pytest.approx(intact - trial.gain(model))
    assert rise != 0
