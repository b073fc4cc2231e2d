# Copy to .github/workflows/, and list your cases under [tool.framecost.gate] in pyproject.toml.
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

      # Your project must list framecost among its dependencies, or add it here.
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
