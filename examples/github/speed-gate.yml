# 1. Merge your factory, and its cases under [tool.framecost.gate] in pyproject.toml. Both sides of a gate need them.
# 2. Set the repository variable FRAMECOST_URL to framecost's git URL, with @COMMIT at its end to pin it.
# 3. Copy this file to .github/workflows/.
name: Speed gate

on:
  pull_request:
    # Adding or removing the label runs the gate again.
    types: [opened, synchronize, reopened, labeled, unlabeled]

permissions:
  contents: read

concurrency:
  group: speed-gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      # This is the pull request merged into its target. A depth of 2 also fetches that target, as HEAD^.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            .github/workflows/speed-gate.yml

      - name: Install torch for the CPU
        run: pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu

      # From git, since framecost is not on PyPI.
      - name: Install framecost
        env:
          FRAMECOST_URL: ${{ vars.FRAMECOST_URL }}
        run: pip install "framecost @ git+${FRAMECOST_URL:?Set this repository variable}"

      # If the project is no package, install its requirements instead.
      - name: Install the project
        run: pip install -e .

      - name: Compare with the target branch
        env:
          ACCEPTED: ${{ contains(github.event.pull_request.labels.*.name, 'accept-slowdown') }}
        run: |
          if [ "$ACCEPTED" = true ]; then
            framecost gate --base HEAD^ --accept '*'
          else
            framecost gate --base HEAD^
          fi
