"""A pipeline implements the whole method for one layout of patches: a regular grid, or detected keypoints."""

from dataclasses import fields, replace

from commonsight.errors import UsageError
from commonsight.pipelines.base import Pipeline
from commonsight.pipelines.grid import GridPipeline
from commonsight.pipelines.keypoints import KeypointPipeline
from commonsight.settings import ModelSettings

PIPELINES: dict[str, type[Pipeline]] = {"grid": GridPipeline, "keypoints": KeypointPipeline}


def create_pipeline(settings: ModelSettings) -> Pipeline:
    """Return the pipeline for the encoder's layout, with the overrides in `settings.parameters` applied."""
    pipeline = PIPELINES[settings.encoder_type.layout].from_settings(settings)
    field_names = [field.name for field in fields(pipeline)]
    for name in settings.parameters:
        if name not in field_names:
            raise UsageError(
                f"`parameters`: {type(pipeline).__name__} has no parameter {name!r}; "
                f"use one of {', '.join(field_names)}"
            )
    return replace(pipeline, **settings.parameters)
