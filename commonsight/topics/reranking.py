"""Relevance scores that re-rank the results of an image search engine.

Every array has one row per image. `engine_ranks` is the engine's order, with the lowest value first, and a
higher relevance is better.
"""

import numpy as np
from scipy.stats import rankdata

from commonsight.base.arrays import Array, Bools, Floats, Ints

# The result at zero-based rank k votes with weight 1 / (k + RANK_OFFSET). Lower favours the first results.
RANK_OFFSET = 3
# Only this many of the first results vote, so that the cost is linear in the length of the list.
MAX_VOTERS = 500
# How often each vote is reweighted by the support for its voter. More suppress more junk near the top.
REWEIGHTING_ROUNDS = 2
# Support is divided by the image's mean similarity to this power, in [0, 1]. Higher favours small topics.
DENSITY_EXPONENT = 0.3
# The weight of the engine's order relative to the support, when the two are perfectly correlated.
ENGINE_WEIGHT = 2.0
TEXT_WEIGHT = 0.5  # the weight of the similarity to the query text, relative to the visual relevance


def score_by_similarity(vectors: Floats, engine_ranks: Array) -> Floats:
    """Return each image's relevance from its support: its similarity to the engine's first results.

    `vectors` holds the unit vectors of distinct images. Typicality alone is insufficient, because junk often
    forms large topics. The engine's order is added in proportion to its squared correlation with the support.
    """
    if len(vectors) < 3:
        return -np.asarray(engine_ranks, float)
    voters = np.argsort(engine_ranks, kind="stable")[:MAX_VOTERS]
    similarity = np.maximum(vectors @ vectors[voters].T, 0) ** 2
    similarity[voters, np.arange(len(voters))] = 0
    density = (similarity.mean(axis=1) + 1e-3) ** DENSITY_EXPONENT
    rank_weights = _compute_rank_weights(engine_ranks[voters]).astype(np.float32)
    votes = rank_weights
    for _ in range(1 + REWEIGHTING_ROUNDS):
        vote_totals = np.full(len(vectors), votes.sum())
        vote_totals[voters] -= votes  # An image does not vote for itself.
        support = similarity @ votes / np.maximum(vote_totals, 1e-9) / density + 1e-9
        votes = rank_weights * (support[voters] / support.max()) ** 2
    engine_scores = _to_z_scores(-rankdata(engine_ranks))
    correlation = max(float(np.mean(engine_scores * _to_z_scores(rankdata(support)))), 0)
    return _to_z_scores(np.sqrt(support)) + ENGINE_WEIGHT * correlation**2 * engine_scores


def score_by_topic(topics: Ints, scores: Floats, is_member: Bools, engine_ranks: Array) -> Floats:
    """Return `scores`, plus 1 for the images of the topic with the most votes.

    `scores` stands for P(d|z), by which section 4.4 of the reward paper ranks images.
    `topics` is each image's nearest topic. Only images with `is_member` vote, weighted by `engine_ranks`.
    """
    if not is_member.any():
        return scores
    best_topic = np.bincount(topics[is_member], _compute_rank_weights(engine_ranks)[is_member]).argmax()
    relevance: Floats = scores + (topics == best_topic)
    return relevance


def average_ranks(relevance: Floats, engine_ranks: Array) -> Floats:
    """Return the negated mean of each image's rank by `relevance` and by the engine.

    This is the blend in section 4.4 of the reward paper.
    """
    blended: Floats = -(rankdata(-relevance) + rankdata(engine_ranks)) / 2
    return blended


def blend_text_scores(relevance: Floats, text_scores: Floats) -> Floats:
    """Return `relevance` blended with `text_scores`, each image's similarity to the query text."""
    return _to_z_scores(relevance) + TEXT_WEIGHT * _to_z_scores(text_scores)


def _compute_rank_weights(engine_ranks: Array) -> Floats:
    weights: Floats = 1 / (rankdata(engine_ranks) - 1 + RANK_OFFSET)
    return weights


def _to_z_scores(values: Array) -> Floats:
    z_scores: Floats = (values - values.mean()) / max(values.std(), 1e-9)
    return z_scores
