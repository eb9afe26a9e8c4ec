"""Instance masks from SAM: the topic model provides the prompts, and then selects among the masks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit
lazy import cv2

from commonsight.base.arrays import Bools, Floats
from commonsight.vision.localise.cues import Cues, PatchGraph
from commonsight.vision.localise.grid import VotingParameters, choose_objects
from commonsight.vision.localise.objects import Objects
from commonsight.vision.localise.proposals import Proposals
from commonsight.vision.masks import find_small_components

# The side of SAM's input, in pixels. Each 64 fewer saves over a quarter of the time, and loses small objects.
SEGMENTER_SIDE = 448
PROMPT_COUNT = 24  # per image. More find more instances, and each costs a pass of the mask decoder
MAX_BOX_PROMPTS = 6  # The remaining prompts are points.
# A point prompt suppresses nearby patches of the same object, on this scale of 1 - affinity + distance².
# Higher spreads the points further apart.
POINT_SUPPRESSION_SCALE = 0.1
MAX_LOGIT = 4.0  # Mask logits are clipped to this magnitude.
MIN_VOTE_FRACTION = 0.4  # of an object's votes, for a pixel to be in its mask. Lower gives larger masks
# A mask is a part of another if more than this fraction of it is inside the other, at an IoU below the next.
MIN_PART_CONTAINMENT = 0.85
MAX_PART_IOU = 0.6


class MaskCues[T](NamedTuple):
    """The cues of a mask, in addition to the `Cues` of its patches."""

    predicted_iou: T  # SAM's own estimate
    stability: T  # the area at logit > 1, divided by the area at logit > -1
    box_fill: T  # the mask's area, divided by its box's
    parent_score: T  # the highest predicted IoU × mean posterior among the masks that it is a part of
    is_narrowest: T  # whether it is the first of SAM's three masks for an ambiguous prompt, often a detail


# Fitted by `python -m benchmarks.fit_boxes --refine`.
VOTING = VotingParameters(
    (
        *Cues(
            posterior=5.48,
            similarity=4.82,
            explained=3.11,
            smoothness=1.26,
            cut=-6.88,
            cut_from_object=-0.91,
            outline=1.11,
            repeats=-9.21,
            coverage=1.92,
            border=-3.04,
            degree=-1.5,
            cohesion=-10.98,
        ),
        *MaskCues(predicted_iou=-0.4, stability=3.13, box_fill=-4.42, parent_score=-2.67, is_narrowest=2.0),
    ),
    even_odds=-7.66,
    score_temperature=1.15,
    min_score=0.02,
)


def create_prompts(graph: PatchGraph, proposals: Proposals, voting: VotingParameters) -> Floats:
    """Return SAM's prompts: the best boxes of `proposals`, then points spread over the likely objects.

    The result has shape (PROMPT_COUNT, 4): x0, y0, x1, y1 as fractions of the image's width and height. A
    point is a box of zero size.
    """
    features = graph.features
    box_scale = _get_box_scale(graph)
    objects, _ = choose_objects(proposals, replace(voting, min_score=0))
    boxes = objects.boxes[:MAX_BOX_PROMPTS] / box_scale
    priorities = graph.posterior * features.saliency**0.25 * (features.descriptors**2).sum(axis=1)
    positions = features.positions / box_scale[:2]
    points = []
    for _ in range(PROMPT_COUNT - len(boxes)):
        best_patch = priorities.argmax()
        points.append(positions[best_patch])
        distances = 1 - graph.affinity[best_patch] + ((positions - positions[best_patch]) ** 2).sum(axis=1)
        priorities = priorities * (1 - np.exp(-distances / POINT_SUPPRESSION_SCALE))
    return np.vstack([boxes.clip(0, 1), np.tile(points, 2)])


def create_mask_proposals(
    graph: PatchGraph, logits: Floats, predicted_iou: Floats
) -> tuple[Proposals, Floats]:
    """Return SAM's non-empty masks as proposals, and their logits, (proposal_count, side, side).

    `logits`, (prompt_count, mask_count, side, side), and `predicted_iou`, (prompt_count, mask_count), are the
    fields of a `Segments`.
    """
    mask_indices = np.indices(predicted_iou.shape)[1].ravel()
    logits = np.stack([_clean_logits(mask_logits) for mask_logits in logits.reshape(-1, *logits.shape[2:])])
    is_non_empty = (logits > 0).any(axis=(1, 2))
    logits = logits[is_non_empty]
    predicted_iou = predicted_iou.ravel()[is_non_empty]
    mask_indices = mask_indices[is_non_empty]
    if not is_non_empty.any():
        return Proposals(np.zeros((0, len(graph.posterior)), bool), np.zeros((0, 4)), np.zeros(0)), logits

    masks = logits > 0
    boxes = _compute_bounding_boxes(masks)
    patch_masks = _downsample_to_grid(masks, graph.features.grid)
    pixels = masks.reshape(len(masks), -1).astype(np.float32)
    areas = pixels.sum(axis=1)
    intersections = pixels @ pixels.T
    unions = areas[:, None] + areas - intersections
    is_contained = intersections > MIN_PART_CONTAINMENT * areas[:, None]
    is_part_of = is_contained & (intersections < MAX_PART_IOU * unions)
    mean_posteriors = patch_masks @ graph.posterior / patch_masks.sum(axis=1)
    mask_cues = MaskCues(
        predicted_iou=predicted_iou,
        stability=(logits > 1).sum(axis=(1, 2)) / (logits > -1).sum(axis=(1, 2)),
        box_fill=pixels.mean(axis=1) / (boxes[:, 2:] - boxes[:, :2]).prod(axis=1),
        parent_score=(is_part_of * predicted_iou * mean_posteriors).max(axis=1),
        is_narrowest=mask_indices == 1,
    )
    cues = np.column_stack([*graph.compute_cues(patch_masks), *mask_cues])
    return Proposals(patch_masks, boxes * _get_box_scale(graph), cues), logits


def choose_instances(
    graph: PatchGraph, logits: Floats, predicted_iou: Floats
) -> tuple[Objects, Floats] | None:
    """Return the objects that SAM's masks vote for, and their mask logits, (object_count, side, side).

    The arguments are those of `create_mask_proposals`. Return None if every mask is empty.
    """
    proposals, logits = create_mask_proposals(graph, logits, predicted_iou)
    if not len(logits):
        return None
    objects, vote_weights = choose_objects(proposals, VOTING)
    # Doubling the logits makes each mask nearly binary, so that its confidence does not weight its vote.
    vote_fractions = np.tensordot(vote_weights, expit(2 * logits), 1).clip(1e-6, 1 - 1e-6)
    voted_logits = (logit(vote_fractions) - logit(MIN_VOTE_FRACTION)).astype(np.float32) / 2
    # If the masks agree on no pixel, use the mask with the largest vote.
    object_logits = np.stack(
        [
            _clean_logits(consensus) if consensus.max() > 0.5 else logits[weights.argmax()]
            for consensus, weights in zip(voted_logits, vote_weights, strict=True)
        ]
    )
    upsampled_size = (SEGMENTER_SIDE, SEGMENTER_SIDE)
    upsampled = np.stack([cv2.resize(mask_logits, upsampled_size) for mask_logits in object_logits])
    is_maximum = upsampled == upsampled.max(axis=(1, 2), keepdims=True)  # keeps every mask non-empty
    boxes = _compute_bounding_boxes((upsampled > 0) | is_maximum)
    return replace(objects, boxes=boxes * _get_box_scale(graph)), object_logits


def _get_box_scale(graph: PatchGraph) -> Floats:
    """Return the image's (width, height, width, height), in units of its longer side."""
    return np.tile(2 * np.diag(graph.features.frames[0]) * graph.features.grid[::-1], 2)


def _clean_logits(logits: Floats) -> Floats:
    """Clip one mask's `logits` to ±MAX_LOGIT, and remove its small connected components."""
    return np.where(find_small_components(logits > 0), -MAX_LOGIT, logits.clip(-MAX_LOGIT, MAX_LOGIT))


def _compute_bounding_boxes(masks: Bools) -> Floats:
    """Return the boxes, (mask_count, 4), of the square `masks`, as fractions of their side."""
    projections = np.stack([masks.any(axis=1), masks.any(axis=2)], axis=1)
    side = len(masks[0])
    starts = projections.argmax(axis=2)
    stops = side - projections[..., ::-1].argmax(axis=2)
    boxes: Floats = np.hstack([starts, stops]) / side
    return boxes


def _downsample_to_grid(masks: Bools, grid: tuple[int, int]) -> Bools:
    """Return (mask_count, patch_count): the patches covered at least half as much as a mask's fullest one."""
    coverage = np.stack(
        [
            cv2.resize(mask.astype(np.float32), grid[::-1], interpolation=cv2.INTER_AREA).ravel()
            for mask in masks
        ]
    )
    is_covered: Bools = coverage >= coverage.max(axis=1, keepdims=True) / 2
    return is_covered
