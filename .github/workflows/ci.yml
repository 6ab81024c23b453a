name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    container:
      image: python:3.14-bookworm  # As in .python-version: Ray has no build for 3.15.
      # For the loopback-only network that Ray is started in, and for its object store.
      options: --init --cap-add=SYS_ADMIN --cap-add=NET_ADMIN --shm-size=1g
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - run: bash .ci/run
