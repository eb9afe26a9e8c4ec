"""Explicit keys for the fields of a serialised dataclass or `NamedTuple`.

Each field declares its key in its annotation, so renaming a field cannot change a file format:

    @dataclass(frozen=True)
    class Summary:
        image_count: Annotated[int, StoredKey("images")]
        cache: Annotated[dict[str, int], NOT_STORED] = field(default_factory=dict)

    to_stored(Summary(3))                # {"images": 3}
    from_stored(Summary, {"images": 3})  # Summary(image_count=3, cache={})

Conversion is shallow: the caller converts nested records and restores tuples.
"""

import dataclasses
from annotationlib import Format, get_annotations
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, cast


class StoredKey(NamedTuple):
    """The key under which a field is serialised. It is part of a format, and must never change."""

    key: str | None


# Marks a field that is deliberately not serialised. Such a field needs a default to be read back.
NOT_STORED = StoredKey(None)


class StoredKeyError(ValueError):
    """Stored data has a key that matches no field, or lacks the key of a field that has no default."""


@cache
def get_stored_keys(record_type: type) -> frozendict[str, str]:
    """Return the map from field name to stored key for `record_type`, in field order.

    Raise `TypeError` if a field does not declare exactly one `StoredKey`, or if two fields share a key.
    """
    annotations: dict[str, Any] = {}
    for base in reversed(record_type.__mro__):
        annotations |= get_annotations(base, format=Format.FORWARDREF)
    keys: dict[str, str] = {}
    for field_name in _get_field_names(record_type):
        metadata = getattr(annotations[field_name], "__metadata__", ())
        declared_keys = [marker.key for marker in metadata if isinstance(marker, StoredKey)]
        qualified_name = f"{record_type.__name__}.{field_name}"
        if len(declared_keys) != 1:
            raise TypeError(f"{qualified_name} must be annotated with one StoredKey, or with NOT_STORED")
        key = declared_keys[0]
        if key in keys.values():
            raise TypeError(f"{qualified_name} has the stored key {key!r}, which another field already has")
        if key is not None:
            keys[field_name] = key
    return frozendict(keys)


def to_stored(record: object) -> dict[str, Any]:
    """Return the field values of `record` by stored key, in field order."""
    record_type: type = type(record)
    keys = get_stored_keys(record_type)
    return {key: getattr(record, field_name) for field_name, key in keys.items()}


def from_stored[Record](record_type: type[Record], stored: Mapping[str, Any]) -> Record:
    """Create a `record_type` from `stored`, which holds values by stored key.

    A field whose key is absent takes its default. Raise `StoredKeyError` if it has no default, or if
    `stored` has a key that no field declares.
    """
    keys = get_stored_keys(cast(type, record_type))
    field_names = {key: field_name for field_name, key in keys.items()}
    unknown_keys = sorted(stored.keys() - field_names.keys())
    if unknown_keys:
        raise StoredKeyError(f"{record_type.__name__} has no field for the stored keys {unknown_keys}")
    missing_keys = [
        key for key, name in field_names.items() if key not in stored and not _has_default(record_type, name)
    ]
    if missing_keys:
        raise StoredKeyError(f"{record_type.__name__} requires the stored keys {missing_keys}")
    return record_type(**{field_names[key]: value for key, value in stored.items()})


def _get_field_names(record_type: Any) -> list[str]:
    if dataclasses.is_dataclass(record_type):
        return [field.name for field in dataclasses.fields(record_type)]
    if hasattr(record_type, "_fields"):
        return list(record_type._fields)
    raise TypeError(f"{record_type.__name__} is neither a dataclass nor a NamedTuple")


def _has_default(record_type: Any, field_name: str) -> bool:
    if not dataclasses.is_dataclass(record_type):
        return field_name in record_type._field_defaults
    field = record_type.__dataclass_fields__[field_name]
    return field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
