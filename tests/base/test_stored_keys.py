"""The explicit map from fields to stored keys."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import pytest

from commonsight.base.stored_keys import NOT_STORED, StoredKey, StoredKeyError, from_stored, to_stored


@dataclass(frozen=True)
class Summary:
    image_count: Annotated[int, StoredKey("images")]
    tags: Annotated[list[str], StoredKey("labels")] = field(default_factory=list)
    cache: Annotated[int, NOT_STORED] = 0


@dataclass(frozen=True)
class NamedSummary(Summary):
    name: Annotated[str | None, StoredKey("title")] = None


class Point(NamedTuple):
    column: Annotated[int, StoredKey("x")]
    row: Annotated[int, StoredKey("y")] = 0


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (Summary(3, ["a"]), {"images": 3, "labels": ["a"]}),
        (NamedSummary(3, name="b"), {"images": 3, "labels": [], "title": "b"}),
        (Point(1, 2), {"x": 1, "y": 2}),
    ],
)
def test_record_round_trips_under_its_stored_keys_in_field_order(record, expected):
    assert list(to_stored(record).items()) == list(expected.items())
    assert from_stored(type(record), expected) == record


def test_absent_key_takes_the_field_default():
    assert from_stored(Summary, {"images": 3}) == Summary(3)
    assert from_stored(Point, {"x": 1}) == Point(1, 0)


@pytest.mark.parametrize(
    ("record_type", "stored", "message"),
    [
        (Summary, {"images": 3, "image_count": 3}, r"no field for the stored keys \['image_count'\]"),
        (Summary, {"images": 3, "cache": 1}, r"no field for the stored keys \['cache'\]"),
        (Summary, {}, r"requires the stored keys \['images'\]"),
        (Point, {"y": 1}, r"requires the stored keys \['x'\]"),
    ],
)
def test_unknown_or_missing_key_is_rejected(record_type, stored, message):
    with pytest.raises(StoredKeyError, match=message):
        from_stored(record_type, stored)


def test_field_without_a_key_is_rejected():
    @dataclass
    class Incomplete:
        width: Annotated[int, StoredKey("w")]
        height: int

    with pytest.raises(TypeError, match=r"Incomplete\.height must be annotated"):
        to_stored(Incomplete(1, 2))


def test_duplicate_key_is_rejected():
    class Ambiguous(NamedTuple):
        width: Annotated[int, StoredKey("size")]
        height: Annotated[int, StoredKey("size")]

    with pytest.raises(TypeError, match=r"Ambiguous\.height has the stored key 'size'"):
        to_stored(Ambiguous(1, 2))
