name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  unix:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test
      - run: .venv/bin/plait info

  windows:
    runs-on: windows-2025
    timeout-minutes: 90
    env:
      PLAIT_TEST_DEVICES: cpu
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install --constraint constraints.txt '.[test]'
      - run: plait train austen --train.steps 20
        working-directory: ${{ runner.temp }}
      # The other tests need Unix's signals, terminals, links or permissions.
      - run: >-
          python -m pytest --ignore tests/ops/test_metal.py
          tests/platforms tests/ops tests/model/test_transformer.py tests/model/test_generation.py
          tests/training/test_curves.py tests/training/test_step.py
