# The same targets as .ci/run, a job each. Tests on real data are skipped here.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  make:
    name: ${{ matrix.targets }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        targets:
          - test
          - lint check-proto docs
          - test-slow
          - test-releases
          - test-oldest test-newest
          - test-torch lint-torch
          - test-cuda
          - test-compose
          - test-ray
          - test-k8s
          - test-s3
          - test-arbiters
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # test-releases, test-torch and test-ray take earlier releases from the history.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # For CPU-only torch, kustomize, SeaweedFS, etcd, Kubernetes, and the oldest and newest Python.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install grpcurl, for the manual's commands
        if: matrix.targets == 'test'
        run: |
          micromamba create --yes --quiet --prefix "$RUNNER_TEMP/grpcurl" --override-channels --channel conda-forge grpcurl
          echo "$RUNNER_TEMP/grpcurl/bin" >> "$GITHUB_PATH"
      - name: Fetch the base image, which the tests never pull
        if: matrix.targets == 'test-compose'
        run: docker pull python:3.12-slim
      - name: Allow the user namespace that keeps Ray, S3 and the arbiters on loopback
        if: matrix.targets == 'test-ray' || matrix.targets == 'test-s3' || matrix.targets == 'test-arbiters'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make --keep-going ${{ matrix.targets }}
