"""Class names and paths render as literal text in Prefect's artifacts."""

import pytest

from commonsight.orchestration.summary import escape_markdown


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("3 categories in 54 images: 4 off_topic.", "3 categories in 54 images: 4 off_topic."),
        ("[cat](https://example.org)", "` [cat](https://example.org) `"),
        ("<img src=x>", "` <img src=x> `"),
        ("_cat_", "` _cat_ `"),
        ("www.example.org", "` www.example.org `"),
        ("a`b", "`` a`b ``"),
        ("a\n\n# b\x1b", r"` a\n\n# b\x1b `"),
    ],
)
def test_markup_is_put_in_a_code_span(text, expected):
    assert escape_markdown(text) == expected
