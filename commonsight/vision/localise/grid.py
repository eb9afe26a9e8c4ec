"""Localise objects on a patch grid: score the proposals by a linear model of their cues, then vote."""

from dataclasses import dataclass

import numpy as np

from commonsight.base.arrays import Floats
from commonsight.vision.localise.cues import CueParameters, Cues
from commonsight.vision.localise.objects import MAX_OBJECT_COUNT, Objects, compute_iou
from commonsight.vision.localise.proposals import ProposalParameters, Proposals


@dataclass(frozen=True)
class VotingParameters:
    """Parameters of `choose_objects`. `benchmarks/fit_boxes.py` fits the first three."""

    weights: tuple[float, ...]  # a proposal's logit is the dot product of its cues with these
    even_odds: float  # the logit at which half of all boxes are correct
    score_temperature: float  # an object's score is sigmoid((logit - even_odds) / score_temperature)

    vote_iou: float = 0.6  # a proposal votes for those with which it has about this IoU or more
    vote_softness: float = 0.08  # the width of that soft threshold, in IoU
    same_object_iou: float = 0.5  # proposals above this IoU show the same object. Lower merges neighbours
    max_shared_fraction: float = 0.3  # of a secondary object's patches that may belong to previous objects
    min_score: float = 0.05  # of a secondary object. Lower raises recall, and adds false boxes


@dataclass(frozen=True)
class GridBoxes:
    """Parameters of localisation on a patch grid."""

    proposals: ProposalParameters = ProposalParameters()
    cues: CueParameters = CueParameters()
    voting: VotingParameters = VotingParameters(
        Cues(
            posterior=1.8,
            similarity=3.6,
            explained=10.2,
            smoothness=-9.8,
            cut=-9.2,
            cut_from_object=-2.1,
            outline=0.16,
            repeats=-66,
            coverage=3.9,
            border=-7.3,
            degree=-1.94,
            cohesion=25.2,
        ),
        even_odds=15.6,
        score_temperature=1.13,
    )


def choose_objects(proposals: Proposals, voting: VotingParameters) -> tuple[Objects, Floats]:
    """Select objects greedily: average the best-supported proposals, suppress those that overlap, and repeat.

    Return the objects, and each proposal's weight in each object, with shape (object_count, proposal_count).
    """
    logits = proposals.cues.astype(float) @ voting.weights
    iou = compute_iou(proposals.boxes[:, None], proposals.boxes)
    support = 1 / (1 + np.exp((voting.vote_iou - iou) / voting.vote_softness))
    inside = proposals.masks.astype(np.float32)
    likelihoods = np.exp(logits - logits.max()) + 1e-300
    max_shared_counts = voting.max_shared_fraction * inside.sum(axis=1)

    instance = np.full(inside.shape[1], -1)
    is_available = np.ones(len(logits), bool)
    boxes: list[Floats] = []
    scores = []
    vote_weights = []
    while is_available.any() and len(boxes) < MAX_OBJECT_COUNT:
        votes = likelihoods * is_available
        best_index = (support @ votes * is_available).argmax()
        votes *= iou[best_index] > voting.same_object_iou
        logit_deficit = voting.even_odds - logits.max() - np.log(votes.sum())
        score = 1 / (1 + np.exp(logit_deficit / voting.score_temperature))
        if boxes and score < voting.min_score:
            break
        instance[proposals.masks[best_index] & (instance < 0)] = len(boxes)
        vote_weights.append(votes / votes.sum())
        boxes.append(vote_weights[-1] @ proposals.boxes)
        scores.append(score)
        is_available &= inside @ (instance >= 0) < max_shared_counts
        is_available &= iou[best_index] < voting.same_object_iou
    return Objects(np.array(boxes), np.minimum.accumulate(scores), instance), np.array(vote_weights)
