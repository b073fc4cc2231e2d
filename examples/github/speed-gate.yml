# 1. List your factory's cases under [tool.framecost.gate] in pyproject.toml.
# 2. Set FRAMECOST_URL below to framecost's git URL, with @COMMIT at its end to pin it.
# 3. Copy this file to .github/workflows/.
name: Speed gate

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]

env:
  # Written here, because a pull request from a fork gets no repository variables.
  FRAMECOST_URL: ""
  # The GPU that your model runs on. Its syncs, kernels and memory are compared too, though the runner has no GPU.
  GPU: h100

permissions:
  contents: read

jobs:
  gate:
    # Of all labels, only accept-slowdown runs the gate again.
    if: ${{ !github.event.label || github.event.label.name == 'accept-slowdown' }}
    # A skipped job counts as passed, so it must not take the name of the required check.
    name: ${{ (!github.event.label || github.event.label.name == 'accept-slowdown') && 'gate' || 'other label' }}
    # Here and not above, or a skipped job would cancel the running one.
    concurrency:
      group: speed-gate-${{ github.ref }}
      cancel-in-progress: true
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      # This is the pull request merged into its target. That target is HEAD^, and --find-commit needs the history.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          lfs: true
          persist-credentials: false

      # Only this step has the token, and it runs none of the pull request's code.
      - name: Fetch the other commits' files in Git LFS, if there are any
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          { git rev-parse HEAD^; git rev-list HEAD^..HEAD; } |
            xargs git -c credential.helper='!gh auth git-credential' lfs fetch origin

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
        run: pip install "framecost @ git+${FRAMECOST_URL:?Set it at the top of this workflow}"

      # If the project is no package, install its requirements instead.
      - name: Install the project
        run: pip install -e .

      - name: Compare with the target branch
        env:
          ACCEPTED: ${{ contains(github.event.pull_request.labels.*.name, 'accept-slowdown') }}
        run: |
          if [ "$ACCEPTED" = true ]; then
            framecost gate --base HEAD^ --gpu "$GPU" --accept '*'
          else
            framecost gate --base HEAD^ --gpu "$GPU" --find-commit
          fi
