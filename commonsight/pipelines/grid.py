"""The pipeline for patches on a regular grid, as a vision transformer produces them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from commonsight.base.arrays import Floats, Ints
from commonsight.clustering.categories import Categoriser, choose_exemplars, compute_centres
from commonsight.clustering.category_model import CategoryModel, References, quantise_vectors
from commonsight.clustering.graph import Graph
from commonsight.clustering.merging import TreeParameters
from commonsight.clustering.mixture import BACKGROUND_THRESHOLD
from commonsight.pipelines.base import Clusters, LearnedModel, Pipeline, Sample, Vectors
from commonsight.pipelines.observations import Observations, Prediction
from commonsight.settings import ModelSettings
from commonsight.topics.em import Counts
from commonsight.topics.model import TopicModel, TopicPriors
from commonsight.topics.recognition import Recognition, compute_prototypes
from commonsight.topics.sensors.appearance import Attention, Binned, Discriminant, Reward, Words
from commonsight.topics.sensors.base import PatchObservations, Sensor
from commonsight.topics.sensors.pose import TemplateCellFromPosterior
from commonsight.vision.codebook import CodebookParameters, learn_codebook
from commonsight.vision.features import Features
from commonsight.vision.localise.cues import PatchGraph
from commonsight.vision.localise.grid import GridBoxes, choose_objects
from commonsight.vision.localise.objects import LIKELY_OBJECT_SCORE, Objects
from commonsight.vision.localise.proposals import propose_regions
from commonsight.vision.matching import grid, nearest
from commonsight.vision.matching.exemplars import ExemplarBank, Rewards
from commonsight.vision.matching.spectral import Matches, match_patches

# `TreeParameters.tolerance` when SigLIP's vectors are fused in. They also separate broad classes, such as
# animals from vehicles, so the cut with the best silhouette is too coarse.
FUSED_TOLERANCE = 0.1
SAMPLE_SIZE = 20_000  # a category needs about ten images in the sample, or 0.05% of a larger collection
EM_STEPS = 6  # over patches. More fit the sample better, and each costs a pass over it


@dataclass(frozen=True)
class SensorWeights:
    """The exponent of each sensor's probabilities.

    Neighbouring patches are far from independent. With exponents of 1, topics drift to parts and scenery.
    """

    words: float = 0.2
    attention: float = 0.4
    discriminant: float = 0.25
    reward: float = 0.5  # in a model without the reward, this is added to `discriminant`
    layout: float = 0.3  # of every other sensor


@dataclass(frozen=True)
class GridPipeline(Pipeline):
    """Clusters images by their encoder's vectors, and initialises the objects' locations from attention."""

    has_tree = True
    calibrated_boxes = True

    images_per_exemplar: int = 3  # fewer gives each image closer exemplars, and makes the bank larger
    exemplar_count_range: tuple[int, int] = (64, 2_048)  # each exemplar takes about 5 KB
    patches_per_word: int = 40  # in the codebook's training set. More are slower, and less noisy
    weights: SensorWeights = SensorWeights()
    matching: grid.GridMatchingParameters = grid.GridMatchingParameters()
    boxes: GridBoxes = GridBoxes()
    recognition: Recognition = Recognition()

    @classmethod
    def from_settings(cls, settings: ModelSettings) -> Self:
        """Return the grid pipeline for `settings`, with the default tuned values."""
        tree_parameters = TreeParameters(tolerance=FUSED_TOLERANCE if settings.fused else 0.0)
        return cls._from_defaults(
            settings,
            CodebookParameters(),
            priors=TopicPriors(),
            sample_size=SAMPLE_SIZE,
            steps=EM_STEPS,
            categoriser=Categoriser(tree=tree_parameters),
        )

    @property
    def sensors(self) -> tuple[Sensor, ...]:
        """The word, the attention and the discriminant, then the variant's sensors."""
        weights = self.weights
        discriminant_weight = weights.discriminant + (0 if self.variant.uses_reward else weights.reward)
        sensors: list[Sensor] = [
            Words(weights.words),
            Attention(weights.attention),
            Discriminant(discriminant_weight),
        ]
        for sensor in self.variant.sensors:
            weight = weights.reward if isinstance(sensor, Reward) else weights.layout
            sensors.append(replace(sensor, weight=weight))
        if self.variant.template:
            sensors.append(TemplateCellFromPosterior(weights.layout, self.variant.template))
        return tuple(sensors)

    def compute_vectors(self, sample: Sample) -> Vectors:
        """Return the category vectors of `sample`, which need no matching pass."""
        return sample.get_category_vectors()

    def find_initial_clusters(self, sample: Sample, graph: Graph) -> Clusters:
        """Return the clusters from EM over the whole images of `graph`, which have no rewards yet."""
        leaves, posterior = self.categoriser.fit_initial_groups(graph, self.seed)
        return Clusters(posterior.groups, leaves, posterior.log_likelihood)

    def build_bank(self, sample: Sample, base: ExemplarBank | None) -> ExemplarBank:
        """Return `base` extended with exemplars from `sample`, chosen by P(d|z).

        Without a `base`, the codebook and the discriminant are learned from those exemplars.
        """
        clusters = sample.clusters
        digests = sample.digests
        exemplar_count = int(np.clip(len(digests) // self.images_per_exemplar, *self.exemplar_count_range))
        indices = choose_exemplars(
            clusters.groups, clusters.ranking_scores, exemplar_count, self.min_group_exemplars
        )
        images = sample.load_features(indices)
        if base is None:
            descriptors = np.concatenate([image.descriptors for image in images])
            patch_count = self.codebook.word_count * self.patches_per_word
            codebook = learn_codebook(descriptors, patch_count, self.codebook, self.seed)
            base = ExemplarBank(codebook, grid.fit_discriminant(images, self.matching))
        exemplars = [grid.create_exemplar(image, base.discriminant, self.matching) for image in images]
        return base.with_exemplars(
            [digests[index] for index in indices], [image.vector for image in images], exemplars
        )

    def categorise(
        self, sample: Sample, graph: Graph, base: CategoryModel | None, first_topic: int
    ) -> CategoryModel:
        """Return the categories of `sample`: find the background, then run EM from the requested cut."""
        clusters = sample.clusters
        rewards = self._to_image_rewards(sample.match_scores)
        base_mixture = base.mixture if base else None
        taxonomy = self.categoriser.build_taxonomy(
            graph, clusters.leaves, clusters.groups, rewards, base_mixture
        )
        mixture, posterior = self.categoriser.fit(
            graph, taxonomy, rewards, self.categories, self.granularity, base_mixture
        )
        quantised_vectors = quantise_vectors(graph.vectors)
        references = References(sample.digests, quantised_vectors, rewards, first_topic + clusters.groups)
        return CategoryModel.from_posterior(references, taxonomy, mixture, posterior)

    def create_initial_model(self, sample: Sample) -> TopicModel:
        """Return a model with uniform tables. Its groups are not categories, and have the number -1."""
        centres = compute_centres(sample.get_vectors().normalize(), sample.clusters.groups)
        thresholds = np.full(len(centres), -1.0)
        category_numbers = np.full(len(centres), -1)
        return self._create_uniform_model(
            self.sensors, sample.load_bank(), centres, thresholds, category_numbers
        )

    def estimate_initial_posterior(self, image: PatchObservations, counts: Counts) -> Floats:
        """Return 1 for each patch whose mean bin over the `Binned` sensors is in the upper half, else 0."""
        binned_sensors = [sensor for sensor in self.sensors if isinstance(sensor, Binned)]
        middle_bin = len(binned_sensors[0].edges) / 2
        mean_bins = counts.readings[:, 1 : 1 + len(binned_sensors)].mean(axis=1)
        object_posterior: Floats = (mean_bins >= middle_bin).astype(float)
        return object_posterior

    def embed(self, vector: Floats, words: Ints, bank: ExemplarBank) -> Floats:
        """Return the encoder's `vector` unchanged."""
        return vector

    def match_pair(self, similarity: Floats, image: Features, other_image: Features) -> Matches:
        """Return the correspondences between two images, assuming no change of scale or rotation."""
        return match_patches(similarity, image.positions, other_image.positions, self.matching.spectral)

    def compute_match_score(self, image: Features, observations: Observations, bank: ExemplarBank) -> float:
        """Return the mean reward of the patches of `image`, weighted by their saliency."""
        return float(image.saliency @ observations.reward / max(len(observations.reward), 1))

    def build_patch_graph(self, image: Features, posterior: Floats, observations: Observations) -> PatchGraph:
        """Return the graph on which regions of `image` are proposed and scored.

        In a model without the reward, the match similarities in `observations` are ignored.
        """
        similarity = observations.similarity if self.variant.uses_reward else np.ones(len(posterior))
        return PatchGraph(image, posterior, similarity, self.boxes.cues)

    def localise(
        self, images: Sequence[Features], observations: Sequence[Observations], model: LearnedModel
    ) -> list[Prediction]:
        """Return each image's posterior and the objects found from it, which have no categories yet."""
        results = model.topics.fold_in(self._build_patch_batch(images, observations, model.bank))
        predictions = []
        for image, image_observations, result in zip(images, observations, results, strict=True):
            patch_graph = self.build_patch_graph(image, result.posterior, image_observations)
            proposals = propose_regions(patch_graph, self.boxes.proposals)
            objects, _ = choose_objects(proposals, self.boxes.voting)
            pose = self._get_stored_pose(result)
            predictions.append(Prediction.from_objects(image_observations, result.posterior, objects, pose))
        return predictions

    def classify(
        self,
        images: Sequence[Features],
        digests: Sequence[str],
        vectors: Floats,
        predictions: Sequence[Prediction],
        model: LearnedModel,
    ) -> list[Prediction]:
        """Return `predictions` with each image's category and score, and each object's category.

        The main object has the image's category. Any other has that of the topic with the nearest prototype.
        """
        bank, topic_model, category_model = model
        assert category_model
        match_scores = np.array(
            [
                self.compute_match_score(image, prediction, bank)
                for image, prediction in zip(images, predictions, strict=True)
            ]
        )
        rewards = self._to_image_rewards(match_scores)
        assignments = category_model.assign(digests, vectors, rewards, self.categoriser)
        prototypes = compute_prototypes(topic_model, bank.codebook.centres)
        group_centres = category_model.mixture.centres
        group_categories = category_model.category_numbers
        # The appended -1 is the category of topic -1, that of an object that resembles no prototype.
        topic_categories = np.append(category_model.map_topics_to_categories(len(topic_model.centres)), -1)

        classified = []
        for index, (image, prediction) in enumerate(zip(images, predictions, strict=True)):
            group = assignments.groups[index]
            background = assignments.background[index]
            topic_cosines = topic_model.centres @ image.vector
            topic = int(topic_cosines.argmax())
            is_foreground = background <= BACKGROUND_THRESHOLD
            is_near_topic = topic_cosines[topic] >= topic_model.thresholds[topic]
            category = group_categories[group] if is_foreground and is_near_topic else -1

            objects = prediction.ranked_objects
            object_topics = self.recognition.classify_objects(
                image.descriptors, objects.instance, len(objects.scores), topic, prototypes
            )
            object_categories = np.where(object_topics == topic, category, topic_categories[object_topics])
            objects, object_categories = _choose_main_object(objects, object_categories, category)

            group_cosines = group_centres @ vectors[index]
            nearest_group = group
            if category < 0:
                # -2 is below any cosine, which excludes the groups that have no category.
                nearest_group = np.where(group_categories >= 0, group_cosines, -2).argmax()
            nearest_cosine = group_cosines[nearest_group]
            nearest_category = group_categories[nearest_group]
            score = self.recognition.score_image(nearest_cosine, match_scores[index], background)
            leaf = assignments.leaves[index]
            classified.append(
                prediction.with_classification(objects, object_categories, nearest_category, score, leaf)
            )
        return classified

    def _to_image_rewards(self, match_scores: Floats) -> Floats:
        """Return the rewards for the mixture model: `match_scores`, or ones in a model without the reward."""
        return match_scores if self.variant.uses_reward else np.ones(len(match_scores))

    def _compute_rewards(
        self,
        images: Sequence[Features],
        projected_descriptors: list[Floats],
        exemplar_indices: list[list[int]],
        bank: ExemplarBank,
        device: str,
    ) -> Iterator[Rewards]:
        exemplar_descriptors = {
            index: bank.get_projected_exemplar(index).descriptors
            for indices in exemplar_indices
            for index in indices
        }
        search_results = nearest.find_nearest_patches(
            projected_descriptors, exemplar_indices, exemplar_descriptors, device
        )
        for candidates, image, indices in zip(search_results, images, exemplar_indices, strict=True):
            exemplars = [bank.get_projected_exemplar(index) for index in indices]
            yield grid.compute_rewards(*candidates, image, exemplars, self.matching)

    def _compute_discriminant(self, image: Features, words: Ints, bank: ExemplarBank) -> Floats:
        return grid.apply_discriminant(image, bank.discriminant)


def _choose_main_object(objects: Objects, categories: Ints, image_category: int) -> tuple[Objects, Ints]:
    """Return `objects` and their `categories` with the main object first, and assigned `image_category`.

    If the first object has another category, the first likely object of `image_category` is swapped with it.
    """
    categories = categories.copy()
    is_candidate = (categories == image_category) & (objects.scores >= LIKELY_OBJECT_SCORE)
    main_index = int(is_candidate.argmax())
    if image_category >= 0 and categories[0] >= 0 and main_index > 0:
        objects = objects.with_main_object(main_index)
        categories[main_index] = categories[0]
    categories[0] = image_category
    return objects, categories
