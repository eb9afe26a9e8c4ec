"""Choosing a vocabulary word as the suggested name of each category."""

from collections.abc import Sequence

import numpy as np

from commonsight.base.arrays import Floats, Ints

# On the standard deviation of a word's cosines within the category. More favours "dog" over one breed.
VARIATION_PENALTY = 0.5
# On a word's mean cosine with the other categories. More favours "dog" over "animal".
OVERLAP_PENALTY = 0.25
# On the rarest word of the vocabulary, falling linearly to 0 for the commonest. More favours everyday words.
RARITY_PENALTY = 0.008


def choose_words(category_vectors: Sequence[Floats], word_vectors: Floats, by_frequency: bool) -> Ints:
    """Return each category's best index into `word_vectors`, of shape (word_count, dimension_count).

    `category_vectors` holds the unit vectors of some images of each category. `by_frequency` states that the
    words are sorted from the commonest to the rarest, and enables RARITY_PENALTY.
    """
    category_count = len(category_vectors)
    category_cosines = [vectors @ word_vectors.T for vectors in category_vectors]
    means = np.stack([cosines.mean(axis=0) for cosines in category_cosines])
    deviations = np.stack([cosines.std(axis=0) for cosines in category_cosines])
    scores = means - VARIATION_PENALTY * deviations
    if category_count > 1:
        scores -= OVERLAP_PENALTY * (means.sum(axis=0) - means) / (category_count - 1)
    if by_frequency:
        scores -= RARITY_PENALTY * np.linspace(0, 1, len(word_vectors))
    return np.asarray(scores.argmax(axis=1))
