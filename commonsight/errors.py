"""The exceptions that users see. Each message is one line that names the problem and the remedy."""


class CommonsightError(Exception):
    """A run failed. The command line exits with status 1."""


class UsageError(CommonsightError, ValueError):
    """An argument or a setting is invalid. The command line exits with status 2."""


class UnreadableError(CommonsightError):
    """One image cannot be read. The message becomes the `reason` column of its row.

    If `is_transient` is true, as for a timeout or a server error, the next run retries the image.
    """

    def __init__(self, reason: str, is_transient: bool = False) -> None:
        super().__init__(reason)
        self.is_transient = is_transient


class BusyError(CommonsightError):
    """Another run is writing to the store."""
