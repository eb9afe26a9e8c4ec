"""Finding fixed cameras. A family counts once in learning, but such a camera's changed frames all count."""

import numpy as np
import pandas as pd

from commonsight.base.arrays import Floats, normalize_vectors
from commonsight.base.tables import build_table, is_in, pack_binary_column
from commonsight.catalog.shard_selection import ShardSelection, compute_table_order, group_by_shard
from commonsight.execution.partitions import Table, look_up_rows
from commonsight.storage.records import read_variable
from commonsight.storage.schema import BINARY_DTYPE
from commonsight.storage.store import Store

# The fewest frames that make a fixed camera, and the most whose median is its scene.
CAMERA_FRAME_RANGE = (8, 64)
UNCHANGED_COSINE = 0.95  # a frame with at least this cosine with its scene shows nothing new
_SCENE_DTYPES = {"head": "str", "scene": BINARY_DTYPE}
_CAMERAS_PER_JOB = 16


def find_scenes(store: Store, images: Table) -> Table:
    """Return `images` with each frame's `scene` vector, and `repeat` if it adds nothing to its family."""
    columns = ["digest", "shard", "row", "head", "original", "same_frame"]
    frames = images[columns].map(_select_frames).persist()
    camera_jobs = frames.shuffle("head").map(_create_camera_jobs)
    scenes = camera_jobs.run_to_table("", _compute_scenes, build_table(_SCENE_DTYPES), store)
    if not scenes.row_count:
        return images.map(_mark_repeats, build_table(_SCENE_DTYPES), build_table({"digest": "str"}))
    scenes = look_up_rows(frames, ["head"], scenes, "head")
    frame_jobs = frames.map(_create_frame_jobs, scenes)
    changed = frame_jobs.run_to_table("", _find_changed_frames, build_table({"digest": "str"}), store)
    return images.map(_mark_repeats, scenes, changed)


def _is_frame(images: pd.DataFrame) -> pd.Series[bool]:
    return images["same_frame"] & images["original"].isna()


def _select_frames(images: pd.DataFrame) -> pd.DataFrame:
    return images[_is_frame(images)]


def _create_camera_jobs(frames: pd.DataFrame) -> list[pd.DataFrame]:
    min_frames, max_frames = CAMERA_FRAME_RANGE
    frame_counts = frames.groupby("head")["digest"].transform("size")
    frames = frames[frame_counts >= min_frames].sort_values("digest")
    first_frames = frames.groupby("head").head(max_frames)
    camera_indices, _ = pd.factorize(first_frames["head"])
    return [job_frames for _, job_frames in first_frames.groupby(camera_indices // _CAMERAS_PER_JOB)]


def _compute_scenes(frames: pd.DataFrame, store: Store) -> pd.DataFrame:
    selections = group_by_shard(frames)
    cameras = frames.groupby("head").indices
    shard_vectors = store.map_concurrently(lambda selection: _read_vectors(store, selection), selections)
    vectors = np.concatenate(shard_vectors)[compute_table_order(selections)]
    medians = normalize_vectors(np.stack([np.median(vectors[rows], axis=0) for rows in cameras.values()]))
    scene_column = pack_binary_column(medians, np.arange(len(medians) + 1))
    return build_table(_SCENE_DTYPES, pd.DataFrame({"head": list(cameras), "scene": scene_column}))


def _join_scenes(images: pd.DataFrame, scenes: pd.DataFrame) -> pd.DataFrame:
    """Return `images` with a `scene` column. The frames of one camera share one array."""
    vectors = np.full(len(scenes) + 1, None)  # The last stays None, for index -1: an image with no scene.
    for index, scene in enumerate(scenes["scene"].tolist()):
        vectors[index] = np.frombuffer(scene, np.float32)
    if len(scenes):
        cameras = images["head"].where(_is_frame(images))
        indices = pd.Index(scenes["head"]).get_indexer(pd.Index(cameras))
    else:
        indices = np.full(len(images), -1)
    return images.assign(scene=pd.Series(vectors[indices], images.index, object))


def _create_frame_jobs(frames: pd.DataFrame, scenes: pd.DataFrame) -> list[ShardSelection]:
    return group_by_shard(_join_scenes(frames, scenes).dropna(subset="scene"))


def _find_changed_frames(selection: ShardSelection, store: Store) -> pd.DataFrame:
    frame_vectors = normalize_vectors(_read_vectors(store, selection))
    scene_vectors = np.stack([selection.scenes[row] for row in selection.rows])
    cosines = np.vecdot(frame_vectors, scene_vectors)
    return pd.DataFrame({"digest": np.array(selection.digests)[cosines < UNCHANGED_COSINE]}, dtype="str")


def _read_vectors(store: Store, selection: ShardSelection) -> Floats:
    return read_variable(store, selection.shard, "vector")[selection.rows]


def _mark_repeats(images: pd.DataFrame, scenes: pd.DataFrame, changed: pd.DataFrame) -> pd.DataFrame:
    follows_representative = images["head"].notna() & (images["head"] != images["digest"])
    is_repeat = follows_representative & ~is_in(images["digest"], changed["digest"])
    return _join_scenes(images, scenes).assign(repeat=is_repeat)
