# The quick tests on each system that the README names. `.ci/run` is the full suite, for Debian on x86-64.
name: Systems

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.12"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # Without CI, a test may skip: these machines have no ImageNet model, and some have no QEMU or signals.
      - run: env -u CI python start.py quick
        shell: bash
