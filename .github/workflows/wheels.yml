name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pipx run cibuildwheel==4.4.0 --output-dir wheels
      # Not in the build's container, whose glibc is older than PySide6's Arm wheels need.
      - name: Run a model from the wheel
        run: |
          pip install wheels/*-cp311-*.whl
          numadeck bench random:small --quant q4_0 --repeats 1
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: wheels
