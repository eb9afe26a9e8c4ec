"""Load the shared fixtures for `tests/` and `benchmarks/tests/`."""

from import_hook import register_fake_encoder

# This must precede the first import of commonsight, which reads the values of `--features` once.
register_fake_encoder()

pytest_plugins = [
    "tests.support.browser",
    "tests.support.crawl",
    "tests.support.environment",
    "tests.support.markers",
    "tests.support.processes",
    "tests.support.servers",
    "tests.support.stores",
]
