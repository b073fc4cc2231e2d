"""Keep the deployment runtimes from reporting to their makers."""

import os
import sys


def keep_telemetry_off() -> None:
    """Call it before ONNX Runtime, OpenVINO or NNCF is imported, as importing is enough to send an event."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO and NNCF use a stub when this import fails. Only their latest releases have a variable to opt out.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
