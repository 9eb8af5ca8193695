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
      - run: conda run --live-stream --name rafters pytest --numprocesses auto --dist loadgroup --no-loadscope-reorder
