"""Redacting the credentials in URLs. These tests make no requests."""

from urllib.parse import quote

import pandas as pd
import pytest

from commonsight.sources import ITEM_COLUMNS, strip_credentials
from commonsight.sources.urls import create_remote_item, disambiguate_redacted_urls, format_rejected_entry

ORIGIN = "https://h.test"
NESTED_URL = "https://me:hush@i.test/a.jpg?w=2&token=hush"


def list_urls(*urls):
    return disambiguate_redacted_urls(
        pd.DataFrame(map(create_remote_item, urls), dtype="str")
    ).drop_duplicates("locator")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("photos/a@b?token=1.jpg", "photos/a@b?token=1.jpg"),
        ("https://h.test:8080/@me/a@2x.jpg?author=3#top", "https://h.test:8080/@me/a@2x.jpg?author=3"),
        ("https://me@mail.test:p@ss@h.test/a.jpg?api_key=1&w=2", "https://h.test/a.jpg?w=2"),
        ("s3://KEY:se/cret@bucket/a?b.jpg", "s3://bucket/a?b.jpg"),
        *(
            (ORIGIN + url, ORIGIN + expected)
            for url, expected in [
                ("/a?X-Amz-Credential=1&X-Amz-Date=2&X-Amz-Signature=3", "/a"),
                ("/a?sv=1&se=2&sp=r&sig=3", "/a"),
                ("/a.jpg?sv=1&amp;sig=hush&amp;w=2", "/a.jpg?w=2"),
                ("/a.jpg?w=2&amp;amp;sig=hush", "/a.jpg?w=2"),
                ("/a.jpg?w=2\\u0026sig=hush", "/a.jpg?w=2"),
                ("/a.jpg?a=1;token=hush;b=2", "/a.jpg?a=1;b=2"),
                ("/a.jpg?token=hush;hush", "/a.jpg"),
                ("/a.jpg?a=1?token=hush", "/a.jpg?a=1"),
                ("/a.jpg&token=hush", "/a.jpg"),
                ("/a.jpg;jsessionid=hush?w=2", "/a.jpg?w=2"),
                ("/a.jpg?w=2%26sig%3Dhush", "/a.jpg?w=2"),
                (f"/p?url={quote(NESTED_URL, safe='')}&q=7", "/p?url=https://i.test/a.jpg%3Fw%3D2&q=7"),
                ("/p?url=https%3A%2F%2Fi.test%2Fa%3Fw%3D2&crop=1;2", None),
                ("/a.jpg?x-oss-process=resize", None),
            ]
            for expected in [expected or url]
        ),
    ],
)
def test_credentials_are_stripped_idempotently(url, expected):
    assert strip_credentials(url) == strip_credentials(expected) == expected


@pytest.mark.parametrize(
    "url",
    [
        *(f"{ORIGIN}/photo.jpg?{name}=hush{{}}" for name in ("code", "key", "token", "sig", "pwd", "policy")),
        *(f"{ORIGIN}/view.html?{name}=hush{{}}" for name in ("photokey", "token", "a=1;sid", "a=1&amp;code")),
        ORIGIN + "/a.jpg?token=hush{}&sv=1&sig=hush",
        ORIGIN + "/a.jpg#hush{}",
        ORIGIN + "/p/" + quote(quote(NESTED_URL, safe="")) + "{}",
        "https://hush{}@h.test/me.jpg",
        "https://me:hush{}@h.test/me.jpg",
    ],
)
def test_urls_that_differ_in_a_redacted_value_get_separate_rows(url):
    urls = [url.format(number) for number in range(10)]
    items = list_urls(*urls, *urls)
    assert items["secret"].tolist() == urls
    assert items["path"].is_unique
    assert "hush" not in items[list(ITEM_COLUMNS)].to_csv()


@pytest.mark.parametrize("url", ["/photo.jpg?code=", "/view.html?photokey=", "/get?token="])
def test_ambiguous_parameter_hashes_to_a_stable_distinct_value(url):
    first, second = (strip_credentials(ORIGIN + url + value) for value in "AB")
    assert strip_credentials(first) == first != second


@pytest.mark.parametrize(
    "query",
    ["X-Amz-Date={0}&X-Amz-Signature={0}", "sv=1&amp;se={0}&amp;sig={0}", "Expires={0}&Signature={0}"],
)
@pytest.mark.parametrize("base_url", ["/a.jpg?", "/get?key=1&"])
def test_resigned_url_is_the_same_image(base_url, query):
    urls = [ORIGIN + base_url + query.format(number) for number in range(3)]
    assert list_urls(*urls)["locator"].tolist() == list_urls(urls[2])["locator"].tolist()


def test_file_with_a_new_token_is_the_same_image_in_the_next_run():
    first, second = (
        list_urls(f"{ORIGIN}/a.jpg?token={value}", f"{ORIGIN}/b.jpg?token={value}") for value in "AB"
    )
    assert first[list(ITEM_COLUMNS)].equals(second[list(ITEM_COLUMNS)])


def test_rejected_entries_have_distinct_names_without_secrets():
    templates = [
        "ftp://me:hush@h.test/a.jpg?token=hush{}",
        "h.test/a?key=hush{}",
        "data:," + "A" * 600 + "{}",
    ]
    names = {format_rejected_entry(template.format(number)) for template in templates for number in range(3)}
    assert len(names) == 9
    assert "hush" not in "".join(names)
    assert format_rejected_entry("file:///a.jpg") == "file:///a.jpg"
