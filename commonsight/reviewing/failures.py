"""Reporting of the exceptions that a job or a request handler raises."""

import logging

from commonsight.base.terminal import escape_controls
from commonsight.errors import CommonsightError

log = logging.getLogger(__name__)


def report_failure(operation: str, error: BaseException) -> str:
    """Log that `operation` raised `error`, and return the message for the page to show.

    A `CommonsightError` or an `OSError` has a message for users. Any other exception is a bug, and is logged
    with its traceback.
    """
    if isinstance(error, CommonsightError | OSError):
        log.error("%s", escape_controls(f"{operation} failed: {error}"))
        return str(error)
    log.error("%s failed with an internal error", escape_controls(operation), exc_info=error)
    return (
        f"internal error ({type(error).__name__}: {error}); "
        "the traceback is in the output of `commonsight review`"
    )
