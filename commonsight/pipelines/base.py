"""`Pipeline`: the steps of the method, which the stages in `tasks` call. Arrays in, arrays out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from commonsight.base.arrays import Array, Floats, Ints, normalize_vectors
from commonsight.clustering.categories import Categoriser
from commonsight.clustering.category_model import CategoryModel
from commonsight.clustering.graph import Graph
from commonsight.pipelines.observations import NO_POSE, Observations, Prediction
from commonsight.settings import ModelSettings
from commonsight.topics.em import Counts
from commonsight.topics.model import FoldInResult, TopicModel, TopicPriors, create_uniform_tables
from commonsight.topics.sensors.base import PatchObservations, Sensor
from commonsight.topics.variants import Variant
from commonsight.vision.codebook import CodebookParameters
from commonsight.vision.features import Features
from commonsight.vision.matching.exemplars import Exemplar, ExemplarBank, Rewards
from commonsight.vision.matching.spectral import Matches

# For display in the report, each image stores this many of its best-matching exemplars, and this many matched
# pairs of positions for each. More make the store larger.
STORED_PARTNER_COUNT = 3
STORED_PAIR_COUNT = 8


class Vectors(NamedTuple):
    """Image vectors that need not be normalised. As int8 they are small enough to send with a task."""

    values: Array  # (image_count, dimension_count)

    def normalize(self) -> Floats:
        """Return the vectors scaled to unit length, as float32."""
        return normalize_vectors(self.values)


class Clusters(NamedTuple):
    """The initial clustering of a sample. Each array has shape (image_count,)."""

    groups: Ints  # -1 for an image that is in no group
    leaves: Ints  # the smaller clusters from which the tree is built
    ranking_scores: Floats  # a score that increases with P(d|z)


class LearnedModel(NamedTuple):
    """The components of a stored model."""

    bank: ExemplarBank
    topics: TopicModel
    categories: CategoryModel | None  # None if the groups of `topics` are the categories


class Sample(Protocol):
    """The training sample, in an order that depends only on the images' content and the seed."""

    @property
    def digests(self) -> list[str]:
        """Each image's content hash."""

    @property
    def clusters(self) -> Clusters:
        """The result of `Pipeline.find_initial_clusters`, once that has run."""

    @property
    def match_scores(self) -> Floats:
        """Each image's match score in the latest matching pass."""

    def load_features(self, indices: Ints, /) -> list[Features]:
        """Return the features of the images at `indices`."""

    def get_vectors(self) -> Vectors:
        """Return each image's vector, as the encoder produced it."""

    def get_category_vectors(self) -> Vectors:
        """Return the vectors for clustering, with a fixed camera's scene subtracted from its frames."""

    def load_bank(self) -> ExemplarBank:
        """Return the exemplar bank of the latest matching pass."""

    def load_observations(self) -> list[Observations]:
        """Return each image's observations from the latest matching pass."""


@dataclass(frozen=True)
class Pipeline(ABC):
    """The method's steps, with the user's model settings and every tuned value as fields.

    The repr is hashed into the model's block keys, so every value that affects learning must be a field.
    """

    # Whether models store a category tree, which can be recut, and extended as the collection grows.
    has_tree: ClassVar[bool]
    # Whether an object's score is the probability that its box is correct.
    calibrated_boxes: ClassVar[bool] = False

    variant: Variant
    categories: int | None  # the requested number of categories, or None to choose it automatically
    granularity: float
    seed: int
    codebook: CodebookParameters
    priors: TopicPriors
    sample_size: int  # the maximum number of training images. More find rarer categories, and take longer
    steps: int  # of EM over patches
    categoriser: Categoriser = Categoriser()
    # The latent sensors are read again after this many EM steps. Reading costs far more than a step.
    latent_update_interval: int = 5
    min_group_exemplars: int = 4  # so that the images of a small group have exemplars to match
    # C in the reward paper: the exemplars matched with each image. Matching time is proportional to it.
    matched: int = 10

    @classmethod
    @abstractmethod
    def from_settings(cls, settings: ModelSettings) -> Self:
        """Return the pipeline for `settings`, with the default tuned values."""

    @classmethod
    def _from_defaults(cls, settings: ModelSettings, codebook: CodebookParameters, **defaults: Any) -> Self:
        """Return a pipeline from the user's `settings`, a default `codebook`, and other `defaults`."""
        return cls(
            variant=settings.variant,
            categories=None if settings.categories == "auto" else settings.categories,
            granularity=settings.granularity,
            seed=settings.seed,
            codebook=codebook if settings.words == "auto" else replace(codebook, word_count=settings.words),
            **defaults,
        )

    def build_initial_bank(self, sample: Sample) -> ExemplarBank | None:
        """Return the exemplars for a matching pass before clustering, or None if clustering needs none."""
        return None

    @abstractmethod
    def compute_vectors(self, sample: Sample) -> Vectors:
        """Return the vectors by which `sample` is clustered."""

    @abstractmethod
    def find_initial_clusters(self, sample: Sample, graph: Graph) -> Clusters:
        """Return the initial clusters of `sample`, from a cut of the tree over its neighbour `graph`."""

    @abstractmethod
    def build_bank(self, sample: Sample, base: ExemplarBank | None) -> ExemplarBank:
        """Return a bank of exemplars chosen from the clusters of `sample`, after those of any `base`."""

    def categorise(
        self, sample: Sample, graph: Graph, base: CategoryModel | None, first_topic: int
    ) -> CategoryModel | None:
        """Return the categories of `sample`, or None if the initial clusters are the categories.

        If `sample` extends a `base` model, its groups in the `TopicModel` are numbered from `first_topic`.
        """
        return None

    def recut(self, model: CategoryModel, graph: Graph) -> CategoryModel:
        """Return `model` with its tree cut at this pipeline's settings. `graph` is that of its references."""
        mixture, posterior = self.categoriser.fit(
            graph, model.taxonomy, model.references.rewards, self.categories, self.granularity
        )
        return CategoryModel.from_posterior(model.references, model.taxonomy, mixture, posterior)

    @abstractmethod
    def create_initial_model(self, sample: Sample) -> TopicModel:
        """Return a model with uniform tables for the clusters of `sample`. Any categories have number 0."""

    @abstractmethod
    def estimate_initial_posterior(self, image: PatchObservations, counts: Counts) -> Floats:
        """Return each patch's initial P(object) for EM. `counts` holds the non-latent sensors' readings."""

    def compute_training_scores(self, images: Sequence[PatchObservations], model: TopicModel) -> list[float]:
        """Return the scores of `images` under the fitted `model`, or [] if `calibrate` needs none."""
        return []

    def calibrate(self, sample: Sample, model: TopicModel, scores: Floats) -> TopicModel:
        """Return the fitted `model` with thresholds chosen from `scores`, the training scores of `sample`."""
        return model

    @property
    @abstractmethod
    def sensors(self) -> tuple[Sensor, ...]:
        """The weighted sensors: those that this pipeline always uses, then the variant's."""

    @abstractmethod
    def embed(self, vector: Floats, words: Ints, bank: ExemplarBank) -> Floats:
        """Return an image's vector for comparison with exemplars and groups, from `vector` and `words`."""

    @abstractmethod
    def match_pair(self, similarity: Floats, image: Features, other_image: Features) -> Matches:
        """Return the correspondences between two images, given the `similarity` matrix of their patches."""

    @abstractmethod
    def compute_match_score(self, image: Features, observations: Observations, bank: ExemplarBank) -> float:
        """Return how well `image` matches its exemplars, according to its `observations`."""

    @abstractmethod
    def localise(
        self, images: Sequence[Features], observations: Sequence[Observations], model: LearnedModel
    ) -> list[Prediction]:
        """Return each image's posterior and objects. Set its category and score, unless `classify` does."""

    def classify(
        self,
        images: Sequence[Features],
        digests: Sequence[str],
        vectors: Floats,
        predictions: Sequence[Prediction],
        model: LearnedModel,
    ) -> list[Prediction]:
        """Return `predictions`, from `localise`, with everything that depends on the cut of the tree.

        `vectors` must be in the same space as `Sample.get_category_vectors`.
        """
        return list(predictions)

    @abstractmethod
    def _compute_rewards(
        self,
        images: Sequence[Features],
        projected_descriptors: list[Floats],
        exemplar_indices: list[list[int]],
        bank: ExemplarBank,
        device: str,
    ) -> Iterator[Rewards]:
        """Yield each image's rewards from matching its descriptors with its exemplars in `bank`."""

    @abstractmethod
    def _compute_discriminant(self, image: Features, words: Ints, bank: ExemplarBank) -> Floats:
        """Return each patch's score under the object-versus-scenery discriminant of `bank`."""

    def compute_observations(
        self, images: Sequence[Features], digests: Sequence[str], bank: ExemplarBank, device: str
    ) -> list[Observations]:
        """Return each image's words, and its rewards from correspondences with its C nearest exemplars."""
        projected_descriptors = [bank.codebook.project(image.descriptors) for image in images]
        image_words = [bank.codebook.assign_words(descriptors) for descriptors in projected_descriptors]
        exemplar_indices = [
            bank.find_nearest_exemplars(self.embed(image.vector, words, bank), digest, self.matched)
            for image, words, digest in zip(images, image_words, digests, strict=True)
        ]
        image_rewards = self._compute_rewards(images, projected_descriptors, exemplar_indices, bank, device)
        observations = []
        for image, words, indices, rewards in zip(
            images, image_words, exemplar_indices, image_rewards, strict=True
        ):
            partners, pairs = _select_stored_matches(image, indices, rewards.matches, bank)
            observations.append(Observations(words, rewards.reward, rewards.similarity, partners, pairs))
        return observations

    def build_patch_observations(
        self, image: Features, observations: Observations, bank: ExemplarBank
    ) -> PatchObservations:
        """Return the topic model's input for `image`, given its `observations` against `bank`."""
        return PatchObservations(
            vector=self.embed(image.vector, observations.words, bank),
            words=observations.words,
            positions=image.positions,
            headings=np.arctan2(image.frames[:, 0, 1], image.frames[:, 1, 1]) / np.float32(2 * np.pi),
            values={
                "attention": image.saliency,
                "discriminant": self._compute_discriminant(image, observations.words, bank),
                "reward": observations.reward,
            },
            match_score=self.compute_match_score(image, observations, bank),
        )

    def add_exemplars(
        self,
        bank: ExemplarBank,
        digests: Sequence[str],
        images: Sequence[Features],
        exemplars: Sequence[Exemplar],
    ) -> ExemplarBank:
        """Return `bank` extended with `exemplars`, each made from the corresponding one of `images`."""
        vectors = []
        for image in images:
            words = bank.codebook.assign_words(bank.codebook.project(image.descriptors))
            vectors.append(self.embed(image.vector, words, bank))
        return bank.with_exemplars(digests, vectors, exemplars)

    def _build_patch_batch(
        self, images: Sequence[Features], observations: Sequence[Observations], bank: ExemplarBank
    ) -> list[PatchObservations]:
        return [
            self.build_patch_observations(image, image_observations, bank)
            for image, image_observations in zip(images, observations, strict=True)
        ]

    def _create_uniform_model(
        self,
        sensors: tuple[Sensor, ...],
        bank: ExemplarBank,
        centres: Floats,
        thresholds: Floats,
        category_numbers: Ints,
    ) -> TopicModel:
        tables = create_uniform_tables(sensors, self.priors, len(bank.codebook.centres), len(centres))
        return TopicModel(sensors, self.priors, tables, centres, thresholds, category_numbers)

    def _get_stored_pose(self, result: FoldInResult) -> Floats:
        """Return the pose in `result` in the form of `Prediction.pose`."""
        template = self.variant.template
        return NO_POSE if template is None or result.pose is None else template.to_circle(result.pose)


def _select_stored_matches(
    image: Features, exemplar_indices: list[int], matches: list[Matches], bank: ExemplarBank
) -> tuple[Array, Floats]:
    """Return the `partners` and `pairs` of `Observations`, from the image's `matches` with each exemplar."""
    scores = [exemplar_matches.score for exemplar_matches in matches]
    best_indices = np.argsort(np.negative(scores), kind="stable")[:STORED_PARTNER_COUNT]
    positions = image.positions
    pairs = np.full((len(best_indices), STORED_PAIR_COUNT, 4), np.nan, np.float32)
    for partner_pairs, index in zip(pairs, best_indices, strict=True):
        partner_matches = matches[index]
        partner_positions = bank.get_projected_exemplar(exemplar_indices[index]).positions
        inliers = np.flatnonzero(partner_matches.is_accepted)
        stride = max(len(inliers) // STORED_PAIR_COUNT, 1)
        selected = inliers[::stride][:STORED_PAIR_COUNT]
        partner_pairs[: len(selected)] = np.hstack(
            [
                positions[partner_matches.image_patches[selected]],
                partner_positions[partner_matches.exemplar_patches[selected]],
            ]
        )
    digest_bytes = bytes.fromhex("".join(bank.digests[exemplar_indices[index]] for index in best_indices))
    return np.frombuffer(digest_bytes, np.uint8).reshape(-1, 16), pairs
