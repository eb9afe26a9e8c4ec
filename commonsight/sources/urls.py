"""Distinguishing URLs from paths, and removing the credentials from URLs. docs/urls.md gives the rules."""

import hashlib
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

import pandas as pd

from commonsight.base.userinfo import USERINFO_PATTERN, strip_userinfo
from commonsight.sources.items import Item, get_file_kind, to_valid_unicode

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
# A parameter starts at & or its HTML and JSON escapes, or at a ; or ? that is followed by `name=`.
_PARAMETER_SEPARATOR = re.compile(r"((?:&|\\u0026|^\?)(?:amp;)*|[;?](?=[\w.%-]+=))")
_FIRST_PARAMETER_SEPARATOR = re.compile(r"\?|[;&](?=[\w.%-]+=)")
_PASSWORD_NAME = re.compile(r".*password.*|pass(wd)?|pwd")
# The parameters of signed URLs, and the additional ones of Azure's.
_SIGNING_NAME = re.compile(
    r"x-(amz|goog|oss)-(?!process).*|awsaccesskeyid|googleaccessid|ossaccesskeyid|key-pair-id|policy|expires|"
    r"signature|sig|pass(word|wd)?|pwd"
)
_AZURE_SIGNING_NAME = re.compile(r"s[vetprs]|spr|srt|sip|sk[a-z]+")
# A URL with all the parameters of one of these sets has a signature that does not select the content.
_SIGNATURE_SCHEMES = [
    *({f"x-{cloud}-signature"} for cloud in ("amz", "goog", "oss")),
    {"signature", "expires"},
    {"signature", "policy"},
    {"sig", "sv"},
]
_TOKEN_NAME = re.compile(
    r".*(token|secret|credential|signature|session|password|hmac|jwt|auth(?!or(?!iz))).*|.*[-_]sig|"
    r".*(api|access|app|client|license|private|subscription)[-_]?key(_?id)?"
)
# These parameters may hold either a secret or the identifier of an image.
_AMBIGUOUS_NAME = re.compile(r".*key(_?id)?|code|sid")
_HASHED_VALUE = re.compile(r"~[0-9a-f]{12}")
_ENCODED_DELIMITER = re.compile(r"%(25)*(3d|40)", re.IGNORECASE)  # A percent-encoded = or @.
# The number of layers of percent-encoding that are searched for a URL inside a URL.
_MAX_NESTING_DEPTH = 3
# The maximum length of the path shown for a rejected list entry, such as a `data:` URL.
_MAX_ENTRY_LENGTH = 500


class _Parameter(NamedTuple):
    separator: str
    name: str  # Percent-decoded, in lower case.
    text: str  # `name=value`, as it appears in the URL.


def get_scheme(location: str) -> str:
    """Return the scheme of a URL in lower case, or "" for a path."""
    match = _SCHEME.match(location)
    return match[1].lower() if match else ""


def is_web(location: str) -> bool:
    """Return whether `location` is an http or https URL."""
    return get_scheme(location) in ("http", "https")


def strip_query(location: str) -> str:
    """Return an http or https URL without its query and fragment. Other locations are unchanged."""
    return re.split(r"[?#]", location, maxsplit=1)[0] if is_web(location) else location


def strip_credentials(location: str) -> str:
    """Return a URL without its user, password, signature and tokens. A path is returned unchanged.

    A value that may identify the image, as in `/get?key=…`, is replaced by a short hash.
    """
    if "://" not in location:
        return location
    url = strip_userinfo(location)
    return _redact_parameters(url.partition("#")[0]) if is_web(url) else url


def create_remote_item(url: str, source: str | None = None, version: str = "") -> Item:
    """Return the row for the file at `url`. `source` defaults to the URL without its credentials."""
    url = to_valid_unicode(url)
    public_url = strip_credentials(url)
    secret = url if url != public_url else ""
    return Item(public_url, source or public_url, version, public_url, secret)


def format_rejected_entry(entry: str) -> str:
    """Return the path to show for a rejected list entry: short, without secrets, and unique to the entry."""
    without_fragment = USERINFO_PATTERN.sub("", entry).partition("#")[0]
    name = _redact_parameters(without_fragment)[:_MAX_ENTRY_LENGTH]
    return name if name == entry else f"{name}#{_compute_fingerprint(entry, {}) or _hash_text(name)}"


def disambiguate_redacted_urls(items: pd.DataFrame) -> pd.DataFrame:
    """Return `items` with `#~HASH` added to the path and locator of URLs that differ only in redacted values.

    URLs that differ only in a cloud provider's signature remain one image. The index must be unique.
    """
    colliding_items = items[(items["secret"] != "") & items["locator"].duplicated(keep=False)]
    if colliding_items.empty:
        return items
    password_indices: dict[str, int] = {}
    fingerprints = colliding_items["secret"].map(lambda url: _compute_fingerprint(url, password_indices))
    fingerprints = fingerprints.reindex(items.index, fill_value="")
    has_variants = fingerprints.groupby(items["locator"]).transform("nunique") > 1
    suffixes = ("#" + fingerprints).where((fingerprints != "") & has_variants, "")
    return items.assign(path=items["path"] + suffixes, locator=items["locator"] + suffixes)


def _strip_parameters(url: str) -> str:
    return _FIRST_PARAMETER_SEPARATOR.split(url, maxsplit=1)[0]


def _parse_parameters(url: str) -> list[_Parameter]:
    tokens = _PARAMETER_SEPARATOR.split(url.removeprefix(_strip_parameters(url)))
    return [
        _Parameter(separator, unquote(text.partition("=")[0]).lower(), text)
        for separator, text in zip(tokens[1::2], tokens[2::2], strict=True)
    ]


def _redact_parameters(url: str, max_depth: int = _MAX_NESTING_DEPTH) -> str:
    """Return `url` without its secret parameters.

    A token is dropped if the URL's path names a file. Otherwise it may select the image, so it is hashed.
    """
    if not re.search("[?=%]", url):
        return url
    base_url = _strip_parameters(url)
    parameters = _parse_parameters(url)
    has_file_name = get_file_kind(base_url) not in ("unknown", "other")
    all_names = {parameter.name for parameter in parameters}
    redacted_url = _redact_nested_url(base_url, max_depth)
    is_in_query = False
    for separator, name, text in parameters:
        is_in_query = is_in_query or separator.startswith("?")
        raw_name, equals_sign, value = text.partition("=")
        is_hashed = _HASHED_VALUE.fullmatch(value)
        is_token = _TOKEN_NAME.fullmatch(name) and not is_hashed
        if not text or _is_signing_parameter(name, all_names) or (is_token and has_file_name):
            continue
        if is_token or (_AMBIGUOUS_NAME.fullmatch(name) and not is_hashed):
            text = f"{unquote(raw_name)}={_hash_text(separator[1:] + text)}"
        else:
            text = (
                _redact_nested_url(raw_name, max_depth) + equals_sign + _redact_nested_url(value, max_depth)
            )
        if is_in_query and "?" not in redacted_url:  # The parameter that began the query was dropped.
            separator = "?"
        redacted_url += separator + text
    return redacted_url


def _redact_nested_url(component: str, max_depth: int) -> str:
    """Return a URL `component` without the secrets of a percent-encoded URL in it, as image proxies use."""
    if not (max_depth and _ENCODED_DELIMITER.search(component)):
        return component
    decoded = unquote(component)
    redacted = _redact_parameters(USERINFO_PATTERN.sub("", decoded), max_depth - 1)
    return component if redacted == decoded else quote(redacted, safe=":/")


def _is_signing_parameter(name: str, all_names: set[str]) -> bool:
    return bool(_SIGNING_NAME.fullmatch(name) or ("sig" in all_names and _AZURE_SIGNING_NAME.fullmatch(name)))


def _hash_text(text: str) -> str:
    return "~" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _compute_fingerprint(url: str, password_indices: dict[str, int]) -> str:
    """Return a hash of everything in `url` that may select the image, or "" if only a signature is redacted.

    A password could be recovered from its hash by brute force, so its index in `password_indices` is hashed
    instead. New passwords are added to that dictionary.
    """

    def get_password_index(password: str) -> str:
        return str(password_indices.setdefault(password, len(password_indices)))

    user, _, password = "".join(USERINFO_PATTERN.findall(url)).partition(":")
    bare_url, _, fragment = USERINFO_PATTERN.sub("", url).partition("#")
    parameters = _parse_parameters(bare_url)
    all_names = {parameter.name for parameter in parameters}
    if any(required_names <= all_names for required_names in _SIGNATURE_SCHEMES):
        parameters = [
            parameter for parameter in parameters if not _is_signing_parameter(parameter.name, all_names)
        ]
        visible_texts = [parameter.text for parameter in _parse_parameters(_redact_parameters(bare_url))]
        all_texts = [parameter.text for parameter in parameters]
        if not (user or password or fragment) and visible_texts == all_texts:
            return ""
    values = [
        get_password_index(text) if _PASSWORD_NAME.fullmatch(name) else text for _, name, text in parameters
    ]
    password_index = password and get_password_index(password)
    return _hash_text(repr([user, password_index, _strip_parameters(bare_url), values, fragment]))
