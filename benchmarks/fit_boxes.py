"""Fit the values of `VotingParameters` to true boxes, as a new backbone needs.

    python -m benchmarks.fit_boxes --set STORE TRUTH.csv [--set STORE TRUTH.csv]... [--refine]

The fit uses every other image of each set, by name. On the rest it prints CorLoc and AP50, with the fitted
values and with the shipped ones. With --refine, the proposals are SAM's masks. It changes no file.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import click
import numpy as np
from scipy.optimize import minimize
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from commonsight.base.arrays import Bools, Floats, compute_offsets
from commonsight.catalog.lookup import read_source_images
from commonsight.catalog.snapshot import Snapshot
from commonsight.datasets.labels import read_matched_labels
from commonsight.errors import CommonsightError, UsageError
from commonsight.evaluation.metrics import MIN_IOU, compute_ap50, match_boxes
from commonsight.pipelines import create_pipeline
from commonsight.pipelines.grid import GridPipeline
from commonsight.settings import RuntimeSettings, WebAccess
from commonsight.storage.schema import BOX_COLUMNS
from commonsight.storage.weights import create_segmenter
from commonsight.vision.localise import instances
from commonsight.vision.localise.cues import Cues
from commonsight.vision.localise.grid import GridBoxes, VotingParameters, choose_objects
from commonsight.vision.localise.objects import Objects, compute_iou
from commonsight.vision.localise.proposals import Proposals, propose_regions

# The L2 penalty on the weights of the standardised cues, against the log-likelihood summed over images.
PENALTY = 1.0
# The weight of the choice among one true box's proposals, relative to the choice for the whole image.
OBJECT_WEIGHT = 0.5
MIN_TOUCHING_IOU = 0.1  # Above this IoU, a wrong proposal competes for a true box.


@dataclass(frozen=True)
class Example:
    """An image with true boxes."""

    proposals: Proposals
    truth: Floats  # (boxes, 4), in units of the longer side

    def generate_choices(self) -> Iterator[tuple[Floats, Bools, float]]:
        """Yield `(cues, is_correct, weight)` for all proposals, and then for each true box's candidates."""
        ious = compute_iou(self.proposals.boxes[:, None], self.truth)
        is_correct = ious.max(axis=1) >= MIN_IOU
        yield self.proposals.cues, is_correct, 1
        for box_ious in ious.T:
            is_candidate = (box_ious >= MIN_IOU) | ((box_ious > MIN_TOUCHING_IOU) & ~is_correct)
            yield self.proposals.cues[is_candidate], box_ious[is_candidate] >= MIN_IOU, OBJECT_WEIGHT

    def detect(self, voting: VotingParameters) -> tuple[Objects, Bools]:
        """Return the objects that `voting` chooses, best first, and a mask of those matching a true box."""
        objects, _ = choose_objects(self.proposals, voting)
        return objects, match_boxes(objects.boxes, self.truth)


def read_examples(store: str, truth_file: str, refine: bool = False) -> list[Example]:
    """Return the images of `store` that have true boxes, in order of name and without duplicates."""
    snapshot = Snapshot.open(store)
    pipeline = create_pipeline(snapshot.settings)
    if not isinstance(pipeline, GridPipeline):
        raise UsageError(f"{store} holds keypoints, and only the boxes of a patch grid have weights")
    truth = read_matched_labels(truth_file, snapshot.images).dropna(subset=BOX_COLUMNS)
    true_boxes = {image: rows[BOX_COLUMNS].to_numpy() for image, rows in truth.groupby("image")}
    images = snapshot.images
    images = images[images.index.isin(true_boxes) & images["duplicate_of"].isna() & images["shard"].notna()]
    if len(images) < 2:
        raise UsageError(f"{truth_file} has boxes for fewer than two of the images in {store}")

    examples = {}
    segmenter = create_segmenter(RuntimeSettings())
    for shard, members in images.groupby("shard"):
        features, predictions = snapshot.read_features(shard), snapshot.read_predictions(shard)
        for member in members.itertuples():
            prediction = predictions[member.row]
            graph = pipeline.build_patch_graph(features[member.row], prediction.posterior, prediction)
            proposals = propose_regions(graph, pipeline.boxes.proposals)
            if refine:
                [image] = read_source_images(members.loc[[member.Index]], segmenter.side, WebAccess())
                prompts = instances.create_prompts(graph, proposals, pipeline.boxes.voting)
                [segments] = segmenter.segment([image], [prompts])
                proposals, _ = instances.create_mask_proposals(graph, *segments)
            truth = true_boxes[member.Index] / max(member.width, member.height)
            examples[member.path] = Example(proposals, truth)
    return [examples[path] for path in sorted(examples)]


def fit_weights(choices: Iterable[tuple[Floats, Bools, float]]) -> Floats:
    """Return the cue weights under which a softmax over each choice most likely picks a correct proposal.

    A choice whose proposals are all correct or all wrong does not constrain the weights, and is skipped.
    """
    informative = [choice for choice in choices if 0 < choice[1].sum() < len(choice[1])]
    if not informative:
        raise UsageError("no image has both right and wrong proposals; check that the true boxes fit them")
    cues, is_correct, importance = zip(*informative, strict=True)
    centred = np.concatenate([values - values.mean(axis=0) for values in cues]).astype(float)
    deviation = centred.std(axis=0)
    deviation[deviation < 1e-6] = 1  # A cue that never varies within an image keeps a weight of 0.
    standardised = centred / deviation
    lengths = list(map(len, is_correct))
    hits = np.concatenate(is_correct)
    starts = compute_offsets(lengths)[:-1]

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        odds = np.exp(standardised @ weights)
        total_odds, correct_odds = np.add.reduceat(odds, starts), np.add.reduceat(odds * hits, starts)
        gradient_weights = np.repeat(importance / total_odds, lengths) - hits * np.repeat(
            importance / correct_odds, lengths
        )
        value = importance @ np.log(total_odds / correct_odds) + PENALTY * weights @ weights / 2
        return value, (odds * gradient_weights) @ standardised + PENALTY * weights

    return minimize(compute_loss, np.zeros(len(deviation)), jac=True, method="L-BFGS-B").x / deviation


def fit_scores(logits: Floats, is_correct: Bools) -> tuple[float, float]:
    """Return the logit at which a box is correct with probability 0.5, and the temperature."""
    if is_correct.all() or not is_correct.any():
        raise UsageError("the boxes are all right or all wrong, so even_odds is unknown; give more images")
    model = LogisticRegression().fit(logits[:, None] - logits.mean(), is_correct)
    return float(logits.mean() - model.intercept_[0] / model.coef_[0, 0]), float(1 / model.coef_[0, 0])


def fit_voting(examples: Sequence[Example], shipped: VotingParameters) -> VotingParameters:
    """Return `shipped` with `weights`, `even_odds` and `score_temperature` fitted to `examples`."""
    weights = fit_weights(choice for example in examples for choice in example.generate_choices())

    # The boxes' logits are recovered from their scores. A first guess keeps those off 0 and 1.
    guess = float(np.median([(example.proposals.cues @ weights).max() for example in examples]))
    voting = replace(shipped, weights=tuple(weights), even_odds=guess, score_temperature=3, min_score=0.02)
    objects, is_correct = zip(*(example.detect(voting) for example in examples), strict=True)
    logits = guess + voting.score_temperature * logit(
        np.concatenate([detected.scores for detected in objects])
    )
    even_odds, temperature = fit_scores(logits, np.concatenate(is_correct))
    return replace(shipped, weights=voting.weights, even_odds=even_odds, score_temperature=temperature)


def evaluate_voting(examples: Sequence[Example], voting: VotingParameters) -> tuple[float, float]:
    """Return the CorLoc of each image's highest-scoring box, and AP50, in percent."""
    objects, is_correct = zip(*(example.detect(voting) for example in examples), strict=True)
    detections = [np.column_stack([detected.boxes, detected.scores]) for detected in objects]
    precision = compute_ap50(detections, [example.truth for example in examples])
    return 100 * float(np.mean([flags[0] for flags in is_correct])), 100 * precision


@click.command(help=__doc__)
@click.option("--set", "sets", type=(str, str), multiple=True, required=True, metavar="STORE TRUTH")
@click.option("--refine", is_flag=True)
def main(sets: tuple[tuple[str, str], ...], refine: bool) -> None:
    shipped = instances.VOTING if refine else GridBoxes().voting
    try:
        examples = {store: read_examples(store, truth, refine) for store, truth in sets}
        fitted = fit_voting([example for subset in examples.values() for example in subset[::2]], shipped)
    except CommonsightError as error:
        raise click.ClickException(str(error)) from None

    mask_cues = instances.MaskCues._fields if refine else ()
    names = [*Cues._fields, *mask_cues, "even_odds", "score_temperature"]
    columns = ([*voting.weights, voting.even_odds, voting.score_temperature] for voting in (fitted, shipped))
    print(f"{'':18}{'fitted':>8}{'shipped':>9}")
    for name, fitted_value, shipped_value in zip(names, *columns, strict=True):
        print(f"{name:18}{fitted_value:8.2f}{shipped_value:9.2f}")
    for store, subset in examples.items():
        metrics = (evaluate_voting(subset[1::2], voting) for voting in (fitted, shipped))
        for name, fitted_value, shipped_value in zip(("CorLoc", "AP50"), *metrics, strict=True):
            scope = f"on {len(subset) // 2} held-out images of {store}"
            print(f"{name:18}{fitted_value:8.1f}{shipped_value:9.1f}  {scope}")


if __name__ == "__main__":
    main()
