name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container: python:3.11-bookworm  # Debian has ocloc, Oclgrind and Chromium as plain packages.
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: bash .ci/run

  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", environments: "py311-core,py311-sycl,py311-opencl"}
          - {python: "3.12", environments: "py312-core,py312-sycl,py312-opencl"}
          - {python: "3.13", environments: "py313-core,py313-sycl,py313-opencl"}
          - {python: "3.11", environments: "oldest,nocc,zig,lint,asv,wheel,cuda12"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install "tox>=4.22"
      - run: tox run -e ${{ matrix.environments }}

  emulated:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: python -m pip install "tox>=4.22"
      - run: tox run -e wine,aarch64
