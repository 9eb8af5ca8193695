name: History

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# GitHub keeps one waiting run and drops the others. That run measures their commits too.
concurrency:
  group: history
  cancel-in-progress: false

jobs:
  measure:
    name: Measure new commits
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 360
    outputs:
      artifact: ${{ steps.upload.outputs.artifact-id }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: main
          fetch-depth: 0
          persist-credentials: false
      - run: make env
      - run: .venv/bin/python scripts/install_baselines.py # ends with --require-baselines
      - run: python3 .ci/results_branch.py restore
      - id: record
        run: .venv/bin/python -m asv_benches record
        timeout-minutes: 330
      # The finished commits are kept even if a later one failed.
      - id: upload
        if: ${{ !cancelled() && steps.record.outcome != 'skipped' }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: asv-results
          path: .asv/results
          include-hidden-files: true
          if-no-files-found: error
          overwrite: true

  store:
    name: Store the results
    needs: measure
    if: ${{ !cancelled() && needs.measure.outputs.artifact }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write # pushes the results branch
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: main
          persist-credentials: true
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: asv-results
          path: ${{ runner.temp }}/results
      - run: python3 .ci/results_branch.py store "$RUNNER_TEMP/results"

  site:
    name: Build the site
    needs: store
    if: ${{ !cancelled() && needs.store.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: main
          fetch-depth: 0
          persist-credentials: false
      - run: python3 -m venv .venv
      - run: .venv/bin/pip install --constraint requirements.lock asv
      - run: python3 .ci/results_branch.py restore
      - run: .venv/bin/asv publish --html-dir site
      - uses: actions/upload-pages-artifact@fc324d3547104276b827a68afc52ff2a11cc49c9 # v5.0.0
        with:
          path: site

  deploy:
    name: Deploy the site
    needs: site
    if: ${{ !cancelled() && needs.site.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      pages: write # deploys
      id-token: write # proves to Pages where the deployment comes from
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@cd2ce8fcbc39b97be8ca5fce6e763baed58fa128 # v5.0.0
