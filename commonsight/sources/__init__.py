"""Listing the sources that a user names, and reading the listed images."""

from commonsight.sources.files import to_local_path
from commonsight.sources.items import EXPORT_MANIFEST_NAME
from commonsight.sources.lister import is_list
from commonsight.sources.listing import list_sources
from commonsight.sources.reading import read_items
from commonsight.sources.urls import strip_credentials

__all__ = [
    "EXPORT_MANIFEST_NAME",
    "ITEM_COLUMNS",
    "is_list",
    "list_sources",
    "read_items",
    "strip_credentials",
    "to_local_path",
]

# The columns of a listing that may be stored. The remaining column, `secret`, holds credentials.
ITEM_COLUMNS = ("path", "source", "version", "locator")
