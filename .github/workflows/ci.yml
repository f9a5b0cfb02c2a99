name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", jax: "jax==0.10.2"}
          - {python: "3.13", jax: "jax"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run
        env:
          JAX_REQUIREMENT: ${{ matrix.jax }}

  lower-bounds:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install uv
      # The test tools declare no lower bounds, so they are resolved afterwards, under these constraints.
      - name: Resolve the lowest versions of the library's dependencies
        run: >-
          uv pip compile pyproject.toml --extra formula --extra plot --extra sklearn
          --resolution lowest-direct --output-file "$RUNNER_TEMP/lowest.txt"
      - run: uv pip install --system --constraint "$RUNNER_TEMP/lowest.txt" ".[test]"
      # Old releases use APIs that the latest pyparsing and pytest deprecate. The check job ignores no such warning.
      - run: python -m pytest -m "" -W ignore::DeprecationWarning
