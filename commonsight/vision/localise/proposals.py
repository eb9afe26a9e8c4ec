"""Proposals: regions of a patch grid that may each be one object, with their boxes and cues."""

from dataclasses import dataclass
from functools import cache

import numpy as np
lazy from scipy.cluster.hierarchy import linkage

from commonsight.base.arrays import Bools, Floats, Ints
from commonsight.vision.features import Features
from commonsight.vision.localise.cues import PatchGraph
lazy from commonsight.vision.localise.proposal_kernels import compute_top_node_masks, find_largest_components


@dataclass(frozen=True)
class ProposalParameters:
    """Parameters of `propose_regions`."""

    # Patches are clustered by a weighted sum of distances in attention affinity, appearance and posterior.
    affinity_weight: float = 0.75
    appearance_weight: float = 0.25
    posterior_weight: float = 0.8
    node_count: int = 60  # the top nodes of each tree are proposed. More reach smaller objects, and cost time
    # The region above each of these posteriors, relative to the peak, is also proposed.
    posterior_thresholds: tuple[float, ...] = (0.3, 0.45, 0.6, 0.75)
    # A second tree, by affinity alone, splits groups of objects. Its nodes exclude lower relative posteriors.
    min_posterior: float = 0.45

    # Each side of a box moves inwards by `inset` cells, and by less if its outermost row or column of patches
    # is well filled or salient.
    inset: float = 1.1
    inset_per_filled: float = 0.65
    inset_per_saliency: float = 0.8
    max_outset: float = 0.5  # in cells
    max_inset: float = 0.4  # as a fraction of the box's width or height
    # A side on the image border that is fuller than this does not move: the border truncates the object.
    truncated_fill: float = 0.25


@dataclass(frozen=True)
class Proposals:
    """An image's candidate regions."""

    masks: Bools  # (proposal_count, patch_count)
    boxes: Floats  # (proposal_count, 4): x0, y0, x1, y1 in units of the image's longer side
    cues: Floats  # (proposal_count, cue_count)


def propose_regions(graph: PatchGraph, parameters: ProposalParameters) -> Proposals:
    """Return connected regions of `graph`, from two hierarchical clusterings and posterior thresholds."""
    features = graph.features
    posterior = graph.posterior
    pairs = _get_pair_indices(len(posterior))
    affinity_distances = 1 - graph.affinity.take(pairs)
    combined_distances = (
        parameters.affinity_weight * affinity_distances
        + parameters.appearance_weight * (1 - graph.appearance.take(pairs))
        + parameters.posterior_weight * np.subtract.outer(posterior, posterior).take(pairs) ** 2
    )
    combined_tree = linkage(combined_distances, "average")
    affinity_tree = linkage(np.sqrt(affinity_distances.clip(0)), "ward")
    relative_posterior = graph.smoothed_posterior / graph.compute_peak(graph.smoothed_posterior)
    regions = [
        compute_top_node_masks(combined_tree, parameters.node_count),
        relative_posterior >= np.array(parameters.posterior_thresholds)[:, None],
        compute_top_node_masks(affinity_tree, parameters.node_count)
        & (relative_posterior > parameters.min_posterior),
    ]
    masks, cell_boxes = find_largest_components(np.concatenate(regions), features.grid[1])
    cell_size = 2 * np.diag(features.frames[0])
    boxes = _refine_boxes(masks, cell_boxes, features, parameters) * np.tile(cell_size, 2)
    return Proposals(masks, boxes, np.column_stack(graph.compute_cues(masks)))


def _refine_boxes(masks: Bools, boxes: Floats, features: Features, parameters: ProposalParameters) -> Floats:
    """Return `boxes`, (proposal_count, 4) in cells, with their sides moved to sub-cell positions.

    An object covers less of its outermost patches if they are few and have low saliency.
    """
    grid_masks = masks.reshape(-1, *features.grid)
    saliency = grid_masks * np.sqrt(features.saliency).reshape(features.grid)
    mean_saliency = saliency.sum(axis=(1, 2)) / masks.sum(axis=1) + 1e-6
    proposal_indices = np.arange(len(masks))
    refined_boxes = boxes.copy()
    for side, (axis, inward_sign) in enumerate([(1, 1), (2, 1), (1, -1), (2, -1)]):  # x0, y0, x1, y1
        patch_counts = grid_masks.sum(axis=axis)
        outermost = boxes[:, side].astype(int) - (inward_sign < 0)
        outer_counts = patch_counts[proposal_indices, outermost]
        outer_saliency = saliency.sum(axis=axis)[proposal_indices, outermost]
        fill = outer_counts / patch_counts.max(axis=1)
        relative_saliency = outer_saliency / outer_counts / mean_saliency
        inset = (
            parameters.inset
            - parameters.inset_per_filled * fill
            - parameters.inset_per_saliency * relative_saliency.clip(0, 2)
        )
        on_border = outermost == (0 if inward_sign > 0 else patch_counts.shape[1] - 1)
        inset = np.where(on_border & (fill > parameters.truncated_fill), 0, inset)
        length = boxes[:, 2 + side % 2] - boxes[:, side % 2]
        inset = inset.clip(-parameters.max_outset, parameters.max_inset * length)
        refined_boxes[:, side] += inward_sign * inset
    return refined_boxes


@cache
def _get_pair_indices(patch_count: int) -> Ints:
    """Return the flat indices of a square matrix's strict upper triangle, in SciPy's condensed order."""
    return np.flatnonzero(np.triu(np.ones((patch_count, patch_count)), 1))
