"""The pipeline for detected regions with SIFT descriptors, which follows the papers.

An initial matching pass, with arbitrary images as exemplars, finds the images that contain objects.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from commonsight.base.arrays import Floats, Ints, normalize_vectors
from commonsight.clustering.categories import Taxonomy, compute_centres, cut_taxonomy
from commonsight.clustering.graph import Graph
from commonsight.clustering.merging import build_tree, find_leaves
from commonsight.pipelines.base import Clusters, LearnedModel, Pipeline, Sample, Vectors
from commonsight.pipelines.observations import Observations, Prediction
from commonsight.settings import ModelSettings
from commonsight.topics import poses
from commonsight.topics.em import Counts
from commonsight.topics.keypoint_topics import Detection, Plsa, adjust_probability, find_mode_boundary
from commonsight.topics.model import FoldInResult, TopicModel, TopicPriors
from commonsight.topics.sensors.appearance import Reward, Words
from commonsight.topics.sensors.base import PatchObservations, Sensor
from commonsight.topics.sensors.pose import Heading, TemplateCellFromWords
from commonsight.vision.codebook import CodebookParameters, learn_codebook
from commonsight.vision.features import Features
from commonsight.vision.localise.keypoints import KeypointBoxParameters, find_objects
from commonsight.vision.matching import keypoints
from commonsight.vision.matching.exemplars import Exemplar, ExemplarBank, Rewards
from commonsight.vision.matching.keypoints import KeypointMatchingParameters
from commonsight.vision.matching.spectral import Matches, SpectralParameters

SAMPLE_SIZE = 4_000  # more find rarer categories, but every training image is matched twice


class RegionPreset(NamedTuple):
    """The parameters for one region detector, following the paper that uses it."""

    codebook: CodebookParameters
    matching: KeypointMatchingParameters
    oriented: bool  # whether each region has its own orientation


REGION_PRESETS = {
    "hessian-affine": RegionPreset(
        CodebookParameters(word_count=500, dimensions=30), KeypointMatchingParameters(), oriented=False
    ),
    "saliency": RegionPreset(
        CodebookParameters(word_count=800, dimensions=40),
        # Orientations are noisy, so these regions are matched less rigidly.
        KeypointMatchingParameters(
            SpectralParameters(neighbour_count=2, candidate_count=400, rigidity=3.0),
            min_chance_match_count=6.0,
        ),
        oriented=True,
    ),
}


@dataclass(frozen=True)
class KeypointPipeline(Pipeline):
    """Uses correspondences to determine which images contain an object, and where it is."""

    has_tree = False

    oriented: bool = False  # as in `RegionPreset`
    max_exemplars: int = 512  # each takes about 70 KB
    exemplar_fraction: float = 0.35  # of a category. More cover unusual objects, and fewer exclude clutter
    codebook_patch_count: int = 30_000  # in the codebook's training set. More are slower, and less noisy
    reward_bin_count: int = 4  # as in the reward paper, section 3.2
    reward_smoothing: float = 0.01  # added to a reward that is used as a weight, so that no weight is 0
    # To initialise EM, a patch is assumed to be on the object if its reward exceeds this.
    initial_reward_threshold: float = 0.1
    # The initial P(object) above and below that threshold. Values nearer 1 and 0 trust it more.
    initial_probabilities: tuple[float, float] = (0.95, 0.02)
    matching: KeypointMatchingParameters = KeypointMatchingParameters()
    detection: Detection = Detection()
    plsa: Plsa = Plsa()
    boxes: KeypointBoxParameters = KeypointBoxParameters()

    @classmethod
    def from_settings(cls, settings: ModelSettings) -> Self:
        """Return the keypoint pipeline for `settings`, with the preset of its region detector."""
        preset = REGION_PRESETS[settings.to_stored()["regions"]]
        return cls._from_defaults(
            settings,
            preset.codebook,
            # The prior on P(z|d) is weak, so that an image can contain no object.
            priors=TopicPriors(pseudo_counts=1.0, shared_scenery=True),
            sample_size=SAMPLE_SIZE,
            steps=settings.variant.steps,
            oriented=preset.oriented,
            matching=preset.matching,
        )

    @property
    def sensors(self) -> tuple[Sensor, ...]:
        """The word and the variant's sensors. Pose sensors include the word, so their weights sum to 1."""
        template = self.variant.template
        if template is None:
            return Words(), *self.variant.sensors
        if self.oriented:
            return Words(0.0), TemplateCellFromWords(0.5, template), Heading(0.5)
        return Words(0.0), TemplateCellFromWords(1.0, template)

    @property
    def _starts_from_plsa(self) -> bool:
        """Whether EM is initialised by plain pLSA, as for baselines A1 to A3, and not from rewards."""
        return not (self.variant.uses_reward or self.variant.template)

    def build_initial_bank(self, sample: Sample) -> ExemplarBank:
        """Return a bank whose codebook, chance level and exemplars come from the first images of `sample`."""
        digests = sample.digests[: self.max_exemplars]
        images = sample.load_features(np.arange(len(digests)))
        all_descriptors = np.concatenate([image.descriptors for image in images])
        codebook = learn_codebook(all_descriptors, self.codebook_patch_count, self.codebook, self.seed)
        word_count = len(codebook.centres)
        appearances = []
        regions = []
        for image in images:
            descriptors = codebook.project(image.descriptors)
            image_words = codebook.assign_words(descriptors)
            appearances.append(_build_appearance(image.vector, image_words, word_count))
            regions.append((descriptors, image.frames))
        bank = ExemplarBank(
            codebook,
            np.zeros(word_count, np.float32),
            mean_appearance=np.mean(appearances, axis=0),
            chance_match_count=keypoints.estimate_chance_match_count(regions, self.matching),
        )
        exemplars = [
            Exemplar(image.descriptors, image.frames, np.ones(len(image.frames))) for image in images
        ]
        return self.add_exemplars(bank, digests, images, exemplars)

    def compute_vectors(self, sample: Sample) -> Vectors:
        """Return the result of `embed` for each image of `sample`, using the words from a matching pass."""
        bank = sample.load_bank()
        unit_vectors = sample.get_vectors().normalize()
        embeddings = [
            self.embed(vector, observations.words, bank)
            for vector, observations in zip(unit_vectors, sample.load_observations(), strict=True)
        ]
        return Vectors(np.stack(embeddings))

    def find_initial_clusters(self, sample: Sample, graph: Graph) -> Clusters:
        """Return a cut of the tree over `graph`, with group -1 for leaves that match at chance level."""
        match_scores = sample.match_scores
        if self.categories == 1:
            return Clusters(np.zeros(len(match_scores), int), np.zeros(len(match_scores), int), match_scores)
        tree, leaves = build_tree(graph, find_leaves(graph, self.seed), self.categoriser.tree)
        leaf_count = leaves.max() + 1
        leaf_scores = np.array(
            [np.quantile(match_scores[leaves == leaf], 0.75) for leaf in range(leaf_count)]
        )
        is_junk_leaf = leaf_scores < min(self.detection.min_category_match_score, leaf_scores.max())
        taxonomy = Taxonomy(tree, leaves, is_junk_leaf)
        groups, is_junk_group = cut_taxonomy(graph.vectors, taxonomy, self.categories, self.granularity)
        return Clusters(np.where(is_junk_group[groups], -1, groups), leaves, match_scores)

    def build_bank(self, sample: Sample, base: ExemplarBank | None) -> ExemplarBank:
        """Return a bank of each group's best-matched images, masked by their rewards in the initial pass.

        `base` is ignored, because keypoint models are never extended.
        """
        bank = sample.load_bank().select_exemplars(set())
        observations = sample.load_observations()
        digests = sample.digests
        groups = sample.clusters.groups
        match_scores = sample.match_scores
        if self._starts_from_plsa:
            image_words = [
                image_observations.words for image_observations in observations[: self.max_exemplars]
            ]
            object_probabilities = self.plsa.estimate_object_probabilities(
                image_words,
                word_count=len(bank.discriminant),
                object_count=groups.max() + 1,
                match_scores=match_scores[: len(image_words)],
                seed=self.seed,
            )
            bank = replace(bank, discriminant=object_probabilities)
        indices = self._choose_exemplars(groups, match_scores)
        images = sample.load_features(indices)
        exemplars = [
            Exemplar(image.descriptors, image.frames, self._compute_exemplar_mask(observations[index].reward))
            for image, index in zip(images, indices, strict=True)
        ]
        return self.add_exemplars(bank, [digests[index] for index in indices], images, exemplars)

    def create_initial_model(self, sample: Sample) -> TopicModel:
        """Return a model with uniform tables and fitted reward bins. Its groups are the categories."""
        centres = compute_centres(self.compute_vectors(sample).normalize(), sample.clusters.groups)
        rewards = np.concatenate([observations.reward for observations in sample.load_observations()])
        sensors = tuple(
            sensor.fit_edges(rewards, self.reward_bin_count) if isinstance(sensor, Reward) else sensor
            for sensor in self.sensors
        )
        thresholds = np.zeros(len(centres))
        category_numbers = np.zeros(len(centres), int)
        return self._create_uniform_model(sensors, sample.load_bank(), centres, thresholds, category_numbers)

    def estimate_initial_posterior(self, image: PatchObservations, counts: Counts) -> Floats:
        """Return each patch's initial P(object): plain pLSA's P(object|w), or a threshold on its reward."""
        if self._starts_from_plsa:
            return image.values["discriminant"]
        return np.where(image.values["reward"] > self.initial_reward_threshold, *self.initial_probabilities)

    def compute_training_scores(self, images: Sequence[PatchObservations], model: TopicModel) -> list[float]:
        """Return the probability under `model` that each of `images` contains an object."""
        results = model.fold_in(images)
        return [_score_image(image, result, model) for image, result in zip(images, results, strict=True)]

    def calibrate(self, sample: Sample, model: TopicModel, scores: Floats) -> TopicModel:
        """Return `model` with the minimum score of an image that contains an object as every threshold.

        With the reward, also fit `model.direction`. `scores` are the training scores of `sample`.
        """
        group_count = len(model.centres)
        if self._starts_from_plsa:
            return replace(model, thresholds=np.full(group_count, min(find_mode_boundary(scores), 0.5)))
        match_scores = sample.match_scores
        if self.variant.uses_reward:
            vectors = self.compute_vectors(sample).normalize()
            has_object = scores >= self.detection.choose_threshold(scores, match_scores)
            model = replace(model, direction=self.detection.fit_direction(vectors, has_object))
            scores = np.array(
                [
                    adjust_probability(score, vector, model.direction)
                    for score, vector in zip(scores, vectors, strict=True)
                ]
            )
        has_pose = self.variant.template is not None
        threshold = self.detection.choose_threshold(scores, match_scores, has_pose)
        return replace(model, thresholds=np.full(group_count, threshold))

    def embed(self, vector: Floats, words: Ints, bank: ExemplarBank) -> Floats:
        """Return the layout `vector` and the histogram of `words`, each centred, as one unit vector."""
        appearance = _build_appearance(vector, words, len(bank.codebook.centres))
        return normalize_vectors(normalize_vectors(appearance - bank.mean_appearance).ravel())

    def match_pair(self, similarity: Floats, image: Features, other_image: Features) -> Matches:
        """Return the correspondences between two images, with scale and rotation taken from their regions."""
        return keypoints.match_regions(similarity, image.frames, other_image.frames, self.matching)

    def compute_match_score(self, image: Features, observations: Observations, bank: ExemplarBank) -> float:
        """Return the image's mean match count per exemplar, divided by the count expected by chance."""
        return float(observations.similarity.sum() / bank.chance_match_count)

    def localise(
        self, images: Sequence[Features], observations: Sequence[Observations], model: LearnedModel
    ) -> list[Prediction]:
        """Return complete predictions. An image and its objects take its most likely topic's category."""
        topic_model = model.topics
        patch_batch = self._build_patch_batch(images, observations, model.bank)
        results = topic_model.fold_in(patch_batch)
        predictions = []
        for image_observations, image, result in zip(observations, patch_batch, results, strict=True):
            objects = find_objects(image.positions, self._mask_posterior(image, result), self.boxes)
            score = _score_image(image, result, topic_model)
            category = topic_model.category_numbers[result.group]
            object_categories = np.full(len(objects.scores), category)
            if score < topic_model.thresholds[result.group]:
                object_categories[0] = -1
            pose = self._get_stored_pose(result)
            prediction = Prediction.from_objects(image_observations, result.posterior, objects, pose)
            predictions.append(prediction.with_classification(objects, object_categories, category, score))
        return predictions

    def _compute_rewards(
        self,
        images: Sequence[Features],
        projected_descriptors: list[Floats],
        exemplar_indices: list[list[int]],
        bank: ExemplarBank,
        device: str,
    ) -> Iterator[Rewards]:
        for image, descriptors, indices in zip(images, projected_descriptors, exemplar_indices, strict=True):
            exemplars = [bank.get_projected_exemplar(index) for index in indices]
            yield keypoints.compute_rewards(
                descriptors, image.frames, exemplars, bank.chance_match_count, self.matching
            )

    def _compute_discriminant(self, image: Features, words: Ints, bank: ExemplarBank) -> Floats:
        return bank.discriminant[words]

    def _choose_exemplars(self, groups: Ints, match_scores: Floats) -> Ints:
        """Return the indices of the images with the highest `match_scores` in each of `groups`."""
        fraction = min(self.exemplar_fraction, self.max_exemplars / len(groups))
        exemplars = []
        for group in range(groups.max() + 1):
            members = np.flatnonzero(groups == group)
            exemplar_count = max(round(fraction * len(members)), self.min_group_exemplars)
            exemplars.append(members[np.argsort(-match_scores[members], kind="stable")[:exemplar_count]])
        return np.concatenate(exemplars)

    def _compute_exemplar_mask(self, rewards: Floats) -> Floats:
        """Return each patch's object weight in [0, 1], which reaches 1 at half the maximum of `rewards`."""
        saturation_reward = rewards.max(initial=0) / 2
        weights = (rewards + self.reward_smoothing) / (saturation_reward + self.reward_smoothing)
        return np.asarray(weights).clip(0, 1)

    def _mask_posterior(self, image: PatchObservations, result: FoldInResult) -> Floats:
        """Return `result.posterior` masked by the pose's template or, without a pose, weighted by the reward.

        Words alone would also include the scenery that usually surrounds an object.
        """
        if self.variant.template and result.pose is not None:
            cells, _ = self.variant.template.assign_cells(image.positions, image.headings, result.pose)
            return result.posterior * (cells > 0)
        weights = image.values["reward"] + self.reward_smoothing if self.variant.uses_reward else 1
        return result.posterior * weights


def _build_appearance(vector: Floats, words: Ints, word_count: int) -> Floats:
    """Return two zero-padded rows: the layout `vector`, and the normalised square root of the word counts."""
    appearance = np.zeros((2, max(len(vector), word_count)), np.float32)
    appearance[0, : len(vector)] = vector
    appearance[1, :word_count] = normalize_vectors(np.sqrt(np.bincount(words, minlength=word_count)))
    return appearance


def _score_image(image: PatchObservations, result: FoldInResult, model: TopicModel) -> float:
    """Return the score in [0, 1] that `image` has an object: P(object|d) or, with a pose, from its votes."""
    if result.pose is None:
        return adjust_probability(1 - result.scenery_weight, image.vector, model.direction)
    return poses.convert_votes_to_score(result.votes)
