name: gate

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      HETMEM_EXPECT: opencl
      HETMEM_BENCH_ACCELERATORS: opencl:0,cpu:1
    steps:
      # HEAD is the pull request merged into its base branch, which is its first parent.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: sudo apt-get update && sudo apt-get install -y pocl-opencl-icd
      - run: python -m pip install ".[opencl]"
      - run: hetmem gate HEAD^1 HEAD --markdown "$GITHUB_STEP_SUMMARY"
