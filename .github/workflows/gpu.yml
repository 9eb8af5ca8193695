# A fork's pull request can rewrite this file, so nothing in it protects the runner.
# docs/ci.md says what does.
name: GPU

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.event.pull_request.number }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash # with pipefail

jobs:
  tests:
    name: GPU tests
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: make env
      - run: .venv/bin/python scripts/install_baselines.py # ends with --require-baselines
      - run: make test ARGS="--require-gpu --require-natten"
      - run: .venv/bin/rafters bench --quick

  gate:
    name: Performance gate
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0 # for the commit messages that accept a slowdown
          persist-credentials: false
      - run: make env
      # HEAD is the pull request merged into its target, which is the first parent.
      - run: .venv/bin/rafters gate HEAD^1 HEAD | tee -a "$GITHUB_STEP_SUMMARY"

  verdict:
    name: GPU verdict
    needs: [tests, gate]
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: python3 .ci/verdict.py
        env:
          NEEDS: ${{ toJSON(needs) }}
