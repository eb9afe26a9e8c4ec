"""The script that fits the box weights recovers known ones, and reads a store as the product does."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from benchmarks import fit_boxes
from commonsight.errors import UsageError
from commonsight.vision.localise.grid import GridBoxes


def test_fit_weights_recovers_the_generating_weights():
    random, weights = np.random.default_rng(0), np.array([2.0, -30, 0, 0])
    # The cues differ in scale, the third is noise, and the fourth is constant.
    cues = [random.normal(5, [1, 0.05, 1, 0], (count, 4)) for count in random.integers(5, 30, 1_000)]
    noisy_logits = [values @ weights + random.gumbel(size=len(values)) for values in cues]
    is_correct = [logits == logits.max() for logits in noisy_logits]
    is_correct[0][:], is_correct[1][:] = False, True
    np.testing.assert_allclose(
        fit_boxes.fit_weights(zip(cues, is_correct, [1] * 1_000, strict=True)), weights, rtol=0.1, atol=0.1
    )


def test_fit_scores_recovers_the_offset_and_temperature():
    random = np.random.default_rng(0)
    logits = random.normal(75, 5, 5_000)
    is_correct = random.random(len(logits)) < expit((logits - 70) / 2)
    assert fit_boxes.fit_scores(logits, is_correct) == pytest.approx((70, 2), abs=0.3)


def test_fitting_raises_without_correct_boxes():
    with pytest.raises(UsageError, match="no image has both"):
        fit_boxes.fit_weights([(np.eye(3), np.zeros(3, bool), 1)])
    with pytest.raises(UsageError, match="all right or all wrong"):
        fit_boxes.fit_scores(np.arange(3.0), np.zeros(3, bool))


@pytest.mark.slow
def test_fitted_weights_localise_held_out_images(collection, finished_store):
    examples = fit_boxes.read_examples(str(finished_store), str(collection.parent / "truth.csv"))
    assert len(examples) == 48
    weights = fit_boxes.fit_weights(
        choice for example in examples[::2] for choice in example.generate_choices()
    )
    fitted = replace(GridBoxes().voting, weights=tuple(weights))
    assert fit_boxes.evaluate_voting(examples[1::2], fitted)[0] >= 90
    assert fit_boxes.evaluate_voting(examples[1::2], replace(fitted, weights=tuple(-weights)))[0] <= 10
