"""The probability that an image's boxes are correct and complete, and its effect on the image's score."""

import numpy as np

from commonsight.base.arrays import Floats, Ints

# Box confidence scales only the part of a score above this value. A lower value lets confident boxes lift
# junk above real images; a higher one gives the boxes less influence.
MIN_TYPICALITY = 0.3


def compute_box_confidence(object_scores: Floats, image_offsets: Ints) -> Floats:
    """Return each image's probability that its main box and its likely boxes are correct, and no other box.

    `object_scores`, of shape (object_count,), is grouped by image, with the main object first.
    `image_offsets`, of shape (image_count,), is the index of each image's main object.
    """
    probabilities = np.maximum(object_scores, 1 - object_scores)
    probabilities[image_offsets] = object_scores[image_offsets]
    if not len(image_offsets):
        return probabilities
    return np.multiply.reduceat(probabilities, image_offsets)


def apply_box_confidence(typicality: Floats, box_confidence: Floats) -> Floats:
    """Return image scores in [0, 1] from each image's `typicality` of its category and its `box_confidence`.

    The square root flattens high typicality so that the boxes dominate: crowds and collages are very typical.
    """
    excess = np.sqrt((typicality - MIN_TYPICALITY).clip(0) * (1 - MIN_TYPICALITY))
    scores: Floats = np.minimum(typicality, MIN_TYPICALITY) + excess * box_confidence
    return scores
