"""Content encodings, ranges, redirects, opt-outs and proxies, against the test's own loopback server."""

import gzip
import re
import zlib

import pandas as pd
import pytest

from commonsight.errors import CommonsightError, UnreadableError
from commonsight.settings import WebAccess
from commonsight.sources import list_sources, read_items
from commonsight.sources.web import decompress_body
from tests.support.samples import make_jpeg, make_tar, make_zip, read_sources

IMAGE = make_jpeg(0)
MEMBERS = {f"{seed}.jpg": make_jpeg(seed) for seed in range(5)}


def compress_in_members(data):
    """Return `data` as a gzip stream of three members, of which the second is empty."""
    return gzip.compress(data[:3]) + gzip.compress(b"") + gzip.compress(data[3:])


def create_handler(body, headers):
    return lambda request: request.send_reply(200, body, headers)


def create_capped_handler(
    data, total_length, end_status=416, get_start=lambda requested_start: requested_start
):
    """Return a handler that sends at most 700 bytes of a range, and `end_status` for a range past the end."""

    def send_range(request):
        start = get_start(int(re.search(r"\d+", request.headers["Range"])[0]))
        body = data[start : start + 700]
        if body:
            request.send_reply(
                206, body, {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{total_length}"}
            )
        else:
            request.send_reply(end_status, data if end_status == 200 else b"")

    return send_range


def fetch_image(url, **settings):
    web = WebAccess(**{"allow_private_hosts": True} | settings)
    [content] = read_items(list_sources([url], web=web), web)
    return content


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("gzip", compress_in_members),
        ("x-gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ],
)
def test_lists_and_images_are_decoded_from_their_content_encoding(http_server, encoding, compress):
    for path, body in {"/l.txt": b"a.jpg", "/a.jpg": IMAGE}.items():
        http_server.pages[path] = create_handler(compress(body), {"Content-Encoding": encoding})
    assert fetch_image(f"{http_server.url}/l.txt") == IMAGE


def test_tar_and_list_files_may_have_several_gzip_members(http_server):
    http_server.pages["/a.tar.gz"] = compress_in_members(make_tar(MEMBERS.items()))
    http_server.pages["/l.txt.gz"] = compress_in_members(b"a.tar.gz")
    assert list(read_sources(f"{http_server.url}/l.txt.gz", private=True).values()) == list(MEMBERS.values())


def test_truncated_last_gzip_member_is_an_error(http_server):
    body = gzip.compress(b"a.jpg\n") + gzip.compress(b"b.jpg\n")[:-10]
    http_server.pages["/l.txt"] = create_handler(body, {"Content-Encoding": "gzip"})
    with pytest.raises(CommonsightError, match="gzip data are damaged"):
        read_sources(f"{http_server.url}/l.txt", private=True)


def test_size_limit_covers_all_gzip_members():
    with pytest.raises(UnreadableError, match="over the limit of 1 MB"):
        decompress_body(gzip.compress(bytes(2**19)) * 3, "gzip", 2**20)


def test_list_entries_are_relative_to_the_redirect_target(http_server):
    http_server.pages = {"/v2/l.txt": b"a.jpg", "/v2/a.jpg": IMAGE}
    http_server.pages["/l.txt"] = lambda request: request.send_reply(302, headers={"Location": "/v2/l.txt"})
    assert read_sources(f"{http_server.url}/l.txt", private=True) == {f"{http_server.url}/v2/a.jpg": IMAGE}


CAPPED_FILES = {
    "a.tar": make_tar(MEMBERS.items()),
    "a.tar.gz": make_tar(MEMBERS.items(), "gz"),
    "l.txt": "".join(f"{name}\n#{'-' * 400}\n" for name in MEMBERS).encode(),
    "a.zip": make_zip(MEMBERS.items()),
    "a.parquet": pd.DataFrame({"image": MEMBERS.values()}).to_parquet(),
}


@pytest.mark.parametrize("name", CAPPED_FILES)
def test_capped_ranges_with_a_total_length_are_read_to_the_end(http_server, name):
    http_server.pages = {f"/{member}": data for member, data in MEMBERS.items()}
    http_server.pages[f"/{name}"] = create_capped_handler(CAPPED_FILES[name], len(CAPPED_FILES[name]))
    assert list(read_sources(f"{http_server.url}/{name}", private=True).values()) == list(MEMBERS.values())


@pytest.mark.parametrize("end_status", [416, 206, 200])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "l.txt"])
def test_capped_ranges_without_a_total_length_are_read_to_the_end(http_server, name, end_status):
    http_server.pages = {f"/{member}": data for member, data in MEMBERS.items()}
    http_server.pages[f"/{name}"] = create_capped_handler(CAPPED_FILES[name], "*", end_status)
    assert list(read_sources(f"{http_server.url}/{name}", private=True).values()) == list(MEMBERS.values())


@pytest.mark.parametrize("name", ["a.zip", "a.parquet"])
def test_format_with_a_footer_needs_the_total_length(http_server, name):
    http_server.pages[f"/{name}"] = create_capped_handler(CAPPED_FILES[name], "*")
    with pytest.raises(CommonsightError, match="does not give the file's length"):
        read_sources(f"{http_server.url}/{name}", private=True)


def test_range_that_starts_before_the_requested_offset_is_aligned(http_server):
    data = CAPPED_FILES["a.tar"]
    http_server.pages["/a.tar"] = create_capped_handler(
        data, len(data), get_start=lambda start: start // 256 * 256
    )
    assert list(read_sources(f"{http_server.url}/a.tar", private=True).values()) == list(MEMBERS.values())


@pytest.mark.parametrize("total_length", ["*", len(CAPPED_FILES["a.tar"])])
@pytest.mark.parametrize("get_start", [lambda start: 0, lambda start: start and start + 1])
def test_wrong_range_is_an_error(http_server, total_length, get_start):
    http_server.pages["/a.tar"] = create_capped_handler(
        CAPPED_FILES["a.tar"], total_length, get_start=get_start
    )
    with pytest.raises(CommonsightError, match="does not send the requested byte range"):
        read_sources(f"{http_server.url}/a.tar", private=True)


@pytest.mark.parametrize(
    ("header", "opts_out"),
    [
        ("noai", True),
        ("nofollow, NoImageAI", True),
        ("commonsight: noindex", True),
        ("otherbot: noai", False),
        ("nofollow", False),
    ],
)
def test_robots_header_opts_out_unless_ignored(http_server, header, opts_out):
    http_server.pages["/a.jpg"] = create_handler(IMAGE, {"X-Robots-Tag": header})
    content = fetch_image(f"{http_server.url}/a.jpg")
    if opts_out:
        assert "opts out" in str(content)
    else:
        assert content == IMAGE
    assert fetch_image(f"{http_server.url}/a.jpg", ignore_opt_outs=True) == IMAGE


def test_user_agent_has_a_version_and_can_be_set(http_server):
    http_server.pages["/a.jpg"] = IMAGE
    fetch_image(f"{http_server.url}/a.jpg")
    fetch_image(f"{http_server.url}/a.jpg", user_agent="ours/2")
    default_agent, custom_agent = (headers["User-Agent"] for _, headers in http_server.requests)
    assert re.fullmatch(r"commonsight/\d+\.\d+.*", default_agent)
    assert custom_agent == "ours/2"


def test_proxy_is_used_only_when_set_and_private_hosts_stay_blocked(http_server, monkeypatch):
    # The server is also the proxy. A request through a proxy has the absolute URL as its path.
    url = f"{http_server.url}/a.jpg"
    proxy = http_server.url.replace("//", "//me:hush@")
    http_server.pages = {"/a.jpg": IMAGE, url: make_jpeg(1)}
    monkeypatch.setenv("http_proxy", http_server.url)
    assert fetch_image(url) == IMAGE
    assert fetch_image(url, proxy=proxy) == make_jpeg(1)
    assert http_server.requests[-1][1]["Proxy-Authorization"] == "Basic bWU6aHVzaA=="
    assert "private" in str(fetch_image(url, proxy=proxy, allow_private_hosts=False))
    assert len(http_server.requests) == 2
