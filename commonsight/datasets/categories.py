"""Resolving the category numbers and names that a user passes to a command."""

from collections.abc import Iterable

import pandas as pd

from commonsight.errors import UsageError

# One category or several, each given by its number or its name.
type CategorySelector = int | str | Iterable[int | str] | None

_MAX_LISTED_CATEGORIES = 12


def get_class_names(categories: pd.DataFrame) -> dict[int, str]:
    """Map each category number, in ascending order, to its name, or to "category-N" if it has none."""
    names = categories.sort_values("category").set_index("category")["name"].fillna("")
    return {
        int(number): name or f"category-{number}" for number, name in zip(names.index, names, strict=True)
    }


def find_categories(categories: pd.DataFrame, number_or_name: int | str) -> list[int]:
    """Return the numbers of the `categories` that match `number_or_name`. Raise UsageError if none does.

    A number takes precedence over a name, and an exact name over a case-insensitive match.
    """
    class_names = get_class_names(categories)
    query = str(number_or_name).strip()
    if query.isdecimal() and int(query) in class_names:
        return [int(query)]
    matches = [number for number, name in class_names.items() if name == query]
    if not matches:
        matches = [number for number, name in class_names.items() if name.casefold() == query.casefold()]
    if not matches:
        raise UsageError(f"there is no category {query!r}; the store has {_format_categories(class_names)}")
    return matches


def resolve_categories(categories: pd.DataFrame, selector: CategorySelector) -> set[int]:
    """Return the numbers of all `categories` that `selector` names. None gives the empty set."""
    if selector is None:
        return set()
    entries = selector if isinstance(selector, Iterable) and not isinstance(selector, str) else [selector]
    return {number for entry in entries for number in find_categories(categories, entry)}


def _format_categories(class_names: dict[int, str]) -> str:
    """Return a list such as "0 (cat), 1, 2" for an error message."""
    entries = [
        str(number) if name == f"category-{number}" else f"{number} ({name})"
        for number, name in class_names.items()
    ]
    if len(entries) > _MAX_LISTED_CATEGORIES:
        entries[_MAX_LISTED_CATEGORIES:] = ["and more"]
    return ", ".join(entries) or "none"
