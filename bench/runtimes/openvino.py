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

# What int8 leaves unquantised stays in float32.
_PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int8": "f32"}
_CAPABILITIES = {"bfloat16": "BF16", "float16": "FP16"}


def properties(dtype: str) -> dict[str, Any]:
    """The settings under which a model is timed, and under which a stream's script runs it."""
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        # Left to itself it takes one thread for each physical core, and bfloat16 wherever there is that.
        "ENABLE_HYPER_THREADING": True,
        "INFERENCE_PRECISION_HINT": _PRECISIONS[dtype],
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "ENABLE_CPU_PINNING": False,
    }


class OpenVino(ExportRuntime):
    title, dtypes, quantised_suffix = "OpenVINO", tuple(_PRECISIONS), ".xml"

    def import_library(self) -> Any:
        keep_telemetry_off()
        return library("openvino", "openvino")

    def load(self, file: Path, threads: int, dtype: str) -> Session:
        core = self.import_library().Core()
        if dtype in _CAPABILITIES and _CAPABILITIES[dtype] not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise UnsupportedError(f"OpenVINO has no {dtype} kernels for this processor. Use `--dtype float32`.")
        # Mapped weights would not count as the process's memory.
        core.set_property({"ENABLE_MMAP": False})
        asked = properties(dtype) | {"INFERENCE_NUM_THREADS": threads}
        compiled = core.compile_model(core.read_model(str(file)), "CPU", asked)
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
        return Session(
            lambda arrays: request.infer(list(arrays), share_inputs=True).to_tuple(), settings | {"precision": dtype}
        )

    def quantise(self, source: Path, target: Path, batches: Sequence[Arrays]) -> None:
        # NNCF imports torch's extension builder, which warns where there is no CUDA.
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        openvino, nncf = self.import_library(), library("nncf", "openvino")
        nncf.set_log_level(logging.ERROR)
        ranges = library("nncf.quantization.range_estimator", "openvino").RangeEstimatorParametersSet
        model = openvino.Core().read_model(str(source))
        names = [each.any_name for each in model.inputs]
        feeds = [dict(zip(names, batch, strict=True)) for batch in batches]
        has_attention = any(each.get_type_name() == "Softmax" for each in model.get_ops())
        # It draws progress bars.
        with contextlib.redirect_stdout(io.StringIO()):
            quantised = nncf.quantize(
                model,
                nncf.Dataset(feeds),
                subset_size=len(feeds),
                model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
                # A stream's running mean is made of these. Rounded to 8 bits in each step, it would stop moving.
                ignored_scope=nncf.IgnoredScope(
                    types=["Subtract", "Divide"] if "state_0" in names else [], validate=False
                ),
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    # Weights of 7 bits, or pairs of products would saturate on processors without VNNI.
                    overflow_fix=nncf.OverflowFix.ENABLE,
                    # Its default, the mean of the clips' extremes, cuts off every clip that is brighter than most.
                    activations_range_estimator_params=ranges.MINMAX,
                ),
            )
        openvino.save_model(quantised, str(target), compress_to_fp16=False)


RUNTIME = OpenVino()
