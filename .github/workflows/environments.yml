name: Environments

on:
  pull_request:
    paths:
      - .github/workflows/environments.yml
      - "*.lock"
      - environment.yml
      - flake.nix
      - Makefile
      - nix/**
      - pyproject.toml
      - scripts/**
  schedule:
    - cron: "47 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: environments-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  nix:
    name: nix develop
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      NIX_CONFIG: |
        experimental-features = nix-command flakes
        sandbox = false
      UV_NO_CACHE: "1"
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Install Nix for one user
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends nix-bin
          sudo install --directory --owner "$USER" /nix
      - run: nix flake check --no-update-lock-file
      - run: nix develop --no-update-lock-file --command python scripts/install_baselines.py
      - run: nix develop --no-update-lock-file --command make test

  conda:
    name: conda env create
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: conda env create --file environment.yml
      - run: conda run --live-stream --name rafters python scripts/install_baselines.py
      - run: conda run --live-stream --name rafters pytest --numprocesses auto --dist loadgroup --no-loadscope-reorder

  pip:
    name: pip install beside ${{ matrix.torch }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        torch:
          - torch==2.11.0 cuda-bindings==13.0.3
          - torch==2.11.0 --torch-backend=cu126
          - torch
    env:
      TORCH: ${{ matrix.torch }}
      UV_NO_CACHE: "1"
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Make a user's environment, without the lock
        run: |
          python3 -m venv .venv
          .venv/bin/pip install uv
          echo "$TORCH" | xargs .venv/bin/uv pip install --python .venv/bin/python
      - run: .venv/bin/pip install .
      - run: .venv/bin/rafters info
      - name: Compile a CUDA kernel of each operator
        run: >-
          .venv/bin/rafters kernel 'x = empty(512, 512).bfloat16(); t = x.view(1, 64, 64, 1, 64);
          softmax(x); na2d(t, t, t, 3); topk(x, 8); hadamard_transform(x);
          matmul(x, x, backend="cuda")'
