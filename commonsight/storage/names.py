"""Category names. In order of precedence: names.json, user-defined class names, and suggestions.json.

A run never writes names.json, so naming a category needs no lock.
"""

import json
import unicodedata
from collections import Counter
from typing import Protocol

from commonsight.errors import CommonsightError, UsageError
from commonsight.storage.store import Store

USER_NAMES_FILE = "names.json"
SUGGESTIONS_FILE = "suggestions.json"
MAX_NAME_LENGTH = 100
# The prefix of the key of a class that the user created without a name. No valid name contains it.
UNNAMED_PREFIX = "\t"


class CategoryIndex(Protocol):
    """The fields of a manifest that names depend on."""

    @property
    def classes(self) -> dict[str, int]: ...

    @property
    def categories(self) -> list[dict[str, int]]: ...


def validate_name(name: str) -> str:
    """Return `name` without surrounding whitespace. Raise `UsageError` unless it is one short line."""
    name = name.strip()
    # Controls, surrogates, unassigned code points, and line and paragraph separators.
    invalid_categories = ("Cc", "Cs", "Cn", "Zl", "Zp")
    has_invalid_character = any(unicodedata.category(character) in invalid_categories for character in name)
    if len(name) > MAX_NAME_LENGTH or has_invalid_character:
        raise UsageError(
            f"a name must be one line of text, of at most {MAX_NAME_LENGTH} characters, not {name!r:.60}"
        )
    return name


def read_names(store: Store, file_name: str) -> dict[int, str]:
    """Read the names in `file_name`, the file of user names or of suggestions, by category number."""
    try:
        return {int(category): str(name) for category, name in json.loads(store.read(file_name)).items()}
    except FileNotFoundError:
        return {}
    except ValueError, AttributeError:
        raise CommonsightError(
            f"{store.url}/{file_name} is damaged; repair it, or delete it and name the categories again"
        ) from None


def write_names(store: Store, file_name: str, names: dict[int, str]) -> None:
    """Merge `names` into the file `file_name`. An empty name removes the entry of its category."""
    merged_names = {number: text for number, text in (read_names(store, file_name) | names).items() if text}
    store.write(file_name, json.dumps(merged_names, indent=1, sort_keys=True).encode(), durable=True)


def read_user_names(store: Store, manifest: CategoryIndex) -> dict[int, str]:
    """Return the names that the user assigned, directly or as class names, by category number."""
    classes = {
        number: name for name, number in manifest.classes.items() if not name.startswith(UNNAMED_PREFIX)
    }
    return classes | read_names(store, USER_NAMES_FILE)


def read_suggested_names(store: Store, manifest: CategoryIndex) -> dict[int, str]:
    """Return the suggested names of the categories that the user has not named, by category number.

    Categories with equal names count as one class, so a repeated name gets its category number as a suffix.
    """
    user_names = read_user_names(store, manifest)
    categories = {entry["category"] for entry in manifest.categories}
    suggestions = {
        number: name
        for number, name in read_names(store, SUGGESTIONS_FILE).items()
        if number in categories and number not in user_names
    }
    name_counts = Counter(
        name.casefold() for number, name in (user_names | suggestions).items() if number in categories
    )
    return {
        number: f"{name} {number}" if name_counts[name.casefold()] > 1 else name
        for number, name in suggestions.items()
    }


def read_all_names(store: Store, manifest: CategoryIndex) -> dict[int, str]:
    """Return the name of every category that has one, by category number."""
    return read_suggested_names(store, manifest) | read_user_names(store, manifest)
