name: benchmarks

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: benchmarks

jobs:
  benchmarks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      HETMEM_EXPECT: cpu,opencl,sycl
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: sudo apt-get update && sudo apt-get install -y pocl-opencl-icd
      - run: python -m pip install ".[bench,opencl,dpnp]"
      - uses: actions/cache/restore@v4
        with:
          path: |
            .asv/results
            .asv/last-commit
          key: asv-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: asv-
      # Runners differ in their processors, and each kind keeps a history of its own.
      - name: Run the suite
        run: |
          processor=$(lscpu | sed -n 's/^Model name: *//p' | head -1 | tr -cd 'A-Za-z0-9')
          sudo hostname "github-${processor:0:50}"
          asv machine --yes
          asv run --python=same --set-commit-hash HEAD --show-stderr
      - name: Report
        if: ${{ !cancelled() }}
        run: |
          hetmem report --expect "$HETMEM_EXPECT" --html .asv/report.html --csv .asv/report.csv \
            --markdown "$GITHUB_STEP_SUMMARY"
          asv publish
      - name: Gate against the last commit that was measured
        if: ${{ !cancelled() }}
        run: |
          base=$(cat .asv/last-commit 2>/dev/null || git rev-parse HEAD~1)
          git rev-parse HEAD > .asv/last-commit
          hetmem gate "$base" HEAD --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: |
            .asv/results
            .asv/last-commit
          key: asv-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: benchmarks
          include-hidden-files: true
          path: |
            .asv/report.*
            .asv/results
            .asv/html
