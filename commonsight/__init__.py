"""Find the categories, the objects and the junk in a pile of unlabelled images.

    result = commonsight.discover("photos", store="out")
    result.export("yolo", "dataset")

Each command of the command line is a function here, under the same name.
"""

from commonsight.api import (
    audit,
    classify,
    correct,
    demo,
    discover,
    evaluate,
    export,
    forget,
    name,
    open,
    refine,
    rerank,
    review,
    schedule,
    search,
    similar,
    ui,
)
from commonsight.errors import CommonsightError, UsageError
from commonsight.orchestration.prefect_api import export_local_credentials as _sign_in
lazy from commonsight.result import Result

_sign_in()

__all__ = [
    "CommonsightError",
    "Result",
    "UsageError",
    "audit",
    "classify",
    "correct",
    "demo",
    "discover",
    "evaluate",
    "export",
    "forget",
    "name",
    "open",
    "refine",
    "rerank",
    "review",
    "schedule",
    "search",
    "similar",
    "ui",
]
