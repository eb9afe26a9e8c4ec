name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with: {python-version: "3.15"}
      - uses: actions/setup-node@v7
        with: {node-version: "26"}
      - run: .ci/run

  # The other tests need signals, links, other users or file names that only POSIX has.
  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with: {python-version: "3.15"}
      - run: pip install ".[test]"
      - run: commonsight demo
      - run: commonsight export commonsight-demo/store --format folders --out commonsight-demo/set
      - run: >-
          pytest -q tests/test_portability.py tests/flows/test_discover.py tests/flows/test_refine.py
          tests/clustering/test_categories.py tests/topics/test_em.py tests/vision/test_boxes.py
          tests/vision/test_decoding.py tests/sources/test_http_protocol.py
