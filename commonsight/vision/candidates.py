"""Find candidate pairs of related images, by Hamming distance between binary sketches.

A sketch has three segments, each robust to different edits:

- The encoder's vector: crops, borders and watermarks, but not a rotation by 90°.
- The spectrum of the signature (a small grey copy, see `previews`): rotations by 90° and mirroring.
- The signs of the signature's gradients: most are unchanged by foreground objects before a fixed camera.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from commonsight.base.arrays import Floats, Ints, Pixels
lazy from commonsight.vision.hamming import find_nearest_in_ranges

FREQUENCY_COUNT = 10  # DCT frequencies of a signature, per axis


class SketchSegment(NamedTuple):
    """A byte range of a sketch. The fraction of differing bits estimates two vectors' angle divided by π."""

    start: int
    stop: int
    bits: int
    # The minimum cosine of an image's nearest candidate, of its second nearest, and so on. Lower finds a few
    # more crops, and costs an alignment for nearly every image of a homogeneous collection.
    min_cosines: tuple[float, ...]

    @property
    def max_distances(self) -> Floats:
        """`min_cosines` converted to Hamming distances."""
        return np.arccos(self.min_cosines) / np.pi * self.bits

    def select_bytes(self, sketches: Pixels) -> Pixels:
        """Return this segment of `sketches`, with shape (image_count, stop - start)."""
        return np.ascontiguousarray(sketches[:, self.start : self.stop])


VECTOR_SEGMENT = SketchSegment(0, 128, 1_024, (0.78, 0.9))
SPECTRUM_SEGMENT = SketchSegment(128, 160, 256, (0.75,))
GRADIENT_SEGMENT = SketchSegment(160, 224, 480, (0.75,))
SKETCH_SEGMENTS = VECTOR_SEGMENT, SPECTRUM_SEGMENT, GRADIENT_SEGMENT


def compute_sketches(vectors: Floats, signatures: Pixels) -> Pixels:
    """Return the sketches, (image_count, 224) bytes, of the images' `vectors` and `signatures`.

    `vectors` has shape (image_count, dimensions) and `signatures` (image_count, side, side).
    Sketches are stored, so any change to them requires a new store format.
    """
    levels = signatures.astype(np.int16)
    gradients = [np.diff(levels, axis=axis).reshape(len(vectors), -1) for axis in (1, 2)]
    segments = (
        _hash_vectors(vectors, VECTOR_SEGMENT.bits),
        _hash_vectors(compute_spectra(signatures), SPECTRUM_SEGMENT.bits),
        np.packbits(np.hstack(gradients) > 0, axis=1),
    )
    padding = GRADIENT_SEGMENT.stop - GRADIENT_SEGMENT.start - GRADIENT_SEGMENT.bits // 8
    return np.pad(np.hstack(segments), [(0, 0), (0, padding)])


def compute_spectra(signatures: Pixels) -> Floats:
    """Return a row of DCT magnitudes for each of `signatures`, invariant to 90° rotations and mirroring."""
    frequencies = np.arange(FREQUENCY_COUNT)
    side = signatures.shape[-1]
    basis = np.cos(np.pi * np.outer(frequencies, np.arange(side) + 0.5) / side)
    # A photograph's coefficients fall roughly as 1 / frequency, so multiply by the frequency.
    magnitudes = np.abs(basis @ signatures @ basis.T) * np.hypot(*np.meshgrid(frequencies, frequencies))
    # Transposing an image swaps the coefficients (row, column) and (column, row), so sort each such pair.
    rows, columns = np.triu_indices(FREQUENCY_COUNT)
    sorted_pairs = np.sort([magnitudes[:, rows, columns], magnitudes[:, columns, rows]], axis=0)
    pairs = np.sqrt(sorted_pairs)[:, :, 1:]  # without the constant coefficient
    # Project out what all images share: the trend with frequency, and the difference within a sorted pair.
    polynomials = np.vander(np.hypot(rows, columns)[1:], 3)
    trend = np.linalg.qr(np.column_stack([polynomials, rows[1:] == 0, rows[1:] == columns[1:]]))[0]
    return np.hstack(list(pairs - pairs @ trend @ trend.T)).astype(np.float32)


def find_nearest_preceding(
    segment: SketchSegment, queries: Pixels, references: Pixels, starts: Ints, stops: Ints
) -> tuple[Ints, Ints, Ints]:
    """Find the candidates of each `queries[i]` in `references[starts[i]:stops[i]]`.

    Return the query index, the reference index and the Hamming distance of each pair within the largest of
    `segment.max_distances`. Callers give ranges of preceding images only, so that the pairs connect a group
    of copies of any size.
    """
    neighbours, distances = _find_nearest(queries, references, starts, stops, len(segment.max_distances))
    is_close = distances <= segment.max_distances.max()
    return np.nonzero(is_close)[0], neighbours[is_close], distances[is_close]


def find_nearest_pivots(sketches: Pixels, pivots: Pixels, count: int) -> Ints:
    """Return the indices of the `count` nearest `pivots` of each of `sketches`, one row per sketch."""
    starts = np.zeros(len(sketches), np.int64)
    neighbours, _ = _find_nearest(sketches, pivots, starts, starts + len(pivots), min(count, len(pivots)))
    return neighbours


def _find_nearest(
    queries: Pixels, references: Pixels, starts: Ints, stops: Ints, count: int
) -> tuple[Ints, Ints]:
    """Call `find_nearest_in_ranges` on rows of bytes, converted to the layout that it requires."""
    query_words = np.array(queries.view(np.uint64))
    reference_words = np.array(references.view(np.uint64).T, order="C")
    return find_nearest_in_ranges(
        query_words, reference_words, starts.astype(np.int64), stops.astype(np.int64), count
    )


def _hash_vectors(vectors: Floats, bit_count: int) -> Pixels:
    """Return the SimHash of each row of `vectors`: the packed signs of `bit_count` random projections."""
    return np.packbits(vectors @ _get_hyperplanes(vectors.shape[1], bit_count) > 0, axis=1)


@cache
def _get_hyperplanes(dimensions: int, bit_count: int) -> Floats:
    return np.random.default_rng(0).standard_normal((dimensions, bit_count), np.float32)
