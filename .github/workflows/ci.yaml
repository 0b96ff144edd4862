name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # .ci/run expects Debian and root. The privilege lets the tests make network namespaces.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v5
      - name: Complete the toolchains
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends python3-dev python3-venv
          rustup component add clippy rustfmt
          rustup target add aarch64-unknown-linux-gnu
      - uses: actions/cache@v4
        with:
          path: ~/.cache/shardline/target-ci
          key: target-${{ hashFiles('Cargo.lock') }}
      - run: .ci/run

  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [check-installs, check-image, check-deploy]
    steps:
      - uses: actions/checkout@v5
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - if: matrix.target == 'check-installs'
        run: sudo apt-get update && sudo apt-get install --yes qemu-user
      - if: matrix.target == 'check-deploy'
        uses: mamba-org/setup-micromamba@v2
      - run: make ${{ matrix.target }}
