"""OpenVINO's CPU plugin, set for latency."""

import contextlib
import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from framecost.bench.host.machine import keep_telemetry_off
from framecost.bench.runtimes.exported import Arrays, ExportRuntime, Session
from framecost.errors import UnsupportedError
from framecost.models.outside.zoos import library

# OpenVINO's name for each dtype's precision. In an int8 model, the layers that are not quantised run in float32.
_PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int8": "f32"}
# The capability that the processor must report for each 16-bit dtype.
_CAPABILITIES = {"bfloat16": "BF16", "float16": "FP16"}


def properties(dtype: str) -> dict[str, Any]:
    """OpenVINO's settings for timing a model. Shipping stores them too, so that a shipped model runs as timed."""
    return {
        "PERFORMANCE_HINT": "LATENCY",
        # OpenVINO's streams are requests that run in parallel, and not live videos.
        "NUM_STREAMS": 1,
        # By default OpenVINO takes at most one thread for each physical core, and uses bfloat16 on any processor that
        # has it. The next two settings make it follow --threads and --dtype.
        "ENABLE_HYPER_THREADING": True,
        "INFERENCE_PRECISION_HINT": _PRECISIONS[dtype],
        # A size of 0 stops OpenVINO from rounding activations to 8 bits on its own while the model runs.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        # Threads are not tied to particular cores, so the system can spread several processes over the machine.
        "ENABLE_CPU_PINNING": False,
    }


class OpenVino(ExportRuntime):
    """The base class exports a case's model to ONNX, checks it and times it, through the methods here."""

    # These are the runtime's name in messages, the values of --dtype that it supports, and the suffix of the file that
    # `quantise` writes.
    title = "OpenVINO"
    dtypes = tuple(_PRECISIONS)
    quantised_suffix = ".xml"

    def import_library(self) -> Any:
        keep_telemetry_off()
        # `library` imports a module. If that is missing, the error tells the user to install framecost's `extra`.
        return library("openvino", extra="openvino")

    def load(self, file: Path, threads: int, dtype: str) -> Session:
        """Load a model with exactly these threads and this precision, or refuse."""
        core = self.import_library().Core()
        if dtype in _CAPABILITIES and _CAPABILITIES[dtype] not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise UnsupportedError(f"OpenVINO has no {dtype} kernels for this processor. Use `--dtype float32`.")
        # Weights that are memory-mapped from the file would be missing from the process's measured memory.
        core.set_property({"ENABLE_MMAP": False})
        requested = properties(dtype) | {"INFERENCE_NUM_THREADS": threads}
        compiled = core.compile_model(core.read_model(str(file)), "CPU", requested)
        settings = {
            "threads": compiled.get_property("INFERENCE_NUM_THREADS"),
            "precision": compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name(),
        }
        if settings != {"threads": threads, "precision": _PRECISIONS[dtype]}:
            raise UnsupportedError(
                f"OpenVINO would use {settings['threads']} threads in {settings['precision']}, and not {threads} in "
                f"{_PRECISIONS[dtype]}. Change --threads or --dtype."
            )
        request = compiled.create_infer_request()
        # A `Session` holds a function that runs the model, and the settings that the record stores.
        return Session(
            lambda arrays: request.infer(list(arrays), share_inputs=True).to_tuple(), settings | {"precision": dtype}
        )

    def quantise(self, source: Path, target: Path, batches: Sequence[Arrays]) -> None:
        """Write an int8 version of the ONNX file `source`. It is calibrated on `batches`, each one call's inputs."""
        # NNCF, OpenVINO's quantiser, imports torch's extension builder, which warns where there is no CUDA.
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        openvino = self.import_library()
        nncf = library("nncf", extra="openvino")
        nncf.set_log_level(logging.ERROR)
        ranges = library("nncf.quantization.range_estimator", extra="openvino").RangeEstimatorParametersSet
        model = openvino.Core().read_model(str(source))
        names = [model_input.any_name for model_input in model.inputs]
        feeds = [dict(zip(names, batch, strict=True)) for batch in batches]
        has_attention = any(node.get_type_name() == "Softmax" for node in model.get_ops())
        # A live stream's state may hold a running mean of the frames, which is updated by subtracting and dividing.
        # It changes very little in one step, so rounding those operators to 8 bits would freeze it. The export of a
        # stream names its state inputs state_0, state_1 and so on.
        is_stream = "state_0" in names
        unquantised_types = ["Subtract", "Divide"] if is_stream else []
        # NNCF draws progress bars on standard output.
        with contextlib.redirect_stdout(io.StringIO()):
            quantised = nncf.quantize(
                model,
                nncf.Dataset(feeds),
                subset_size=len(feeds),
                model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
                ignored_scope=nncf.IgnoredScope(types=unquantised_types, validate=False),
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    # This limits weights to 7 bits. A processor without VNNI (x86's int8 dot product) adds pairs of
                    # products in 16 bits, which 8-bit weights could overflow.
                    overflow_fix=nncf.OverflowFix.ENABLE,
                    # By default an activation's range is the mean of each clip's extremes, which saturates on any
                    # clip that is brighter than most. MINMAX takes the extremes over all clips.
                    activations_range_estimator_params=ranges.MINMAX,
                ),
            )
        openvino.save_model(quantised, str(target), compress_to_fp16=False)


# The harness finds this file's runtime under this name.
RUNTIME = OpenVino()
