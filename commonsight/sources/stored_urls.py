"""Redaction of the URLs in a store, which may have been written when `urls` recognised fewer secrets."""

from urllib.parse import unquote

import pandas as pd

from commonsight.sources.archives import get_archive_locator
from commonsight.sources.items import UNREADABLE_PREFIX
from commonsight.sources.urls import is_web, strip_credentials

# Only an HTTP URL with parameters or escapes can still contain a secret.
_CANDIDATE_PATTERN = r"(?i)https?://.*[=%]"


def redact_locator(locator: str) -> str:
    """Return a stored `locator` or source, with the current redaction rules applied to its URL."""
    url_with_fragment = get_archive_locator(locator) or locator.removeprefix(UNREADABLE_PREFIX)
    url = url_with_fragment.partition("#")[0]
    return locator.replace(url, strip_credentials(url)) if is_web(url) else locator


def redact_stored_urls(images: pd.DataFrame) -> pd.DataFrame:
    """Redact the `locator`, `source` and `path` columns of `images`, so that they match a new listing.

    Rows whose locators become equal are deduplicated. Return `images` itself if nothing changes.
    """
    locator_replacements = _find_replacements(images["locator"])
    source_replacements = _find_replacements(images["source"])
    if not locator_replacements and not source_replacements:
        return images
    locators = images["locator"].map(locator_replacements).fillna(images["locator"]).astype("str")
    sources = images["source"].map(source_replacements).fillna(images["source"]).astype("str")
    paths = images["path"].mask(locators != images["locator"], locators.map(_format_path))
    redacted_images = images.assign(path=paths, source=sources, locator=locators)
    return redacted_images.drop_duplicates("locator", ignore_index=True)


def _find_replacements(locators: pd.Series[str]) -> dict[str, str]:
    """Return the redacted form of each of the `locators` that contains a secret."""
    candidates = locators[locators.str.contains(_CANDIDATE_PATTERN)].unique()
    redacted_forms = {locator: redact_locator(locator) for locator in candidates}
    return {locator: redacted for locator, redacted in redacted_forms.items() if redacted != locator}


def _format_path(locator: str) -> str:
    """Return the value of the `path` column for the `locator` of a URL or of a remote archive's member."""
    locator = locator.removeprefix(UNREADABLE_PREFIX)
    archive = get_archive_locator(locator)
    return f"{archive}/{unquote(locator.split(':')[1])}" if archive else locator
