"""Removal of the userinfo component (`user:password@`) from URLs."""

import re

# Matches up to the last @ of the authority, or a password with an unescaped slash, as in S3 secret keys.
USERINFO_PATTERN = re.compile(r"(?<=://)(?:[^/?#]*@|[^/:@\[]+:(?!\d*(?:[/?#]|$))[^@]*@)")
# In an Azure URL, the text before the @ is a container name, not a credential.
_AZURE_CONTAINER = re.compile(r"(?i)(abfss?|wasbs?|az)://[a-z0-9$-]+@[^/@]+(/|$)")


def strip_userinfo(url: str) -> str:
    """Return `url` without its user name and password."""
    return url if _AZURE_CONTAINER.match(url) else USERINFO_PATTERN.sub("", url)
