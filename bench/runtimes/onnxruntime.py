"""ONNX Runtime's CPU provider, with all its graph optimisations."""

import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from framecost.bench.host.machine import keep_telemetry_off
from framecost.bench.runtimes.exported import Arrays, ExportRuntime, Session
from framecost.models.outside.onnx_file import inputs_of, read_graph, remove_notes
from framecost.models.outside.zoos import library

# The severity at which ONNX Runtime logs only errors.
_ERRORS_ONLY = 3
# An ONNX file is a protobuf message, which holds at most 2 GB. A larger model keeps its weights in a second file.
_MAX_SINGLE_FILE_BYTES = 2e9


def _keep_states_in_float(file: Path) -> None:
    """Make a quantised stream return its next state as it was computed, before it is rounded to 8 bits.

    A state may hold a running mean of the frames. That changes very little in one step, so rounding it in every step
    would freeze it.
    """
    model = read_graph(file)
    producers = {name: node for node in model.graph.node for name in node.output}
    # framecost's export of a stream gives these names to the outputs that are the next state.
    state_names = [output.name for output in model.graph.output if output.name.startswith("next_state_")]
    for name in state_names:
        # The quantiser leaves the chain: float state -> QuantizeLinear -> DequantizeLinear -> the graph's output.
        dequantize = producers.get(name)
        if dequantize is None or dequantize.op_type != "DequantizeLinear":
            continue
        quantize = producers.get(dequantize.input[0])
        if quantize is None:
            continue
        # Nodes inside the graph keep reading the rounded state, under a new name. The output gets the float state.
        rounded_name = f"{name}_rounded"
        for node in model.graph.node:
            node.input[:] = [rounded_name if input_name == name else input_name for input_name in node.input]
        dequantize.output[0] = rounded_name
        model.graph.node.add(op_type="Identity", input=quantize.input[:1], output=[name])
    file.write_bytes(model.SerializeToString())


class OnnxRuntime(ExportRuntime):
    # These are the runtime's name in messages, the values of --dtype that it supports, and the suffix of the file that
    # `quantise` writes.
    title = "ONNX Runtime"
    dtypes = ("float32", "int8")
    quantised_suffix = ".onnx"

    def import_library(self) -> Any:
        keep_telemetry_off()
        # `library` imports a module. If that is missing, the error names the pip extra to install.
        runtime = library("onnxruntime", extra="onnxruntime")
        # Some releases ignore the environment variable that turns telemetry off, and need this call.
        runtime.disable_telemetry_events()
        runtime.set_default_logger_severity(_ERRORS_ONLY)
        return runtime

    def load(self, file: Path, threads: int, dtype: str) -> Session:
        """Load a model to run on this many threads. The file already has its precision, so `dtype` is only reported."""
        runtime = self.import_library()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        options.inter_op_num_threads = 1
        session = runtime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
        names = [model_input.name for model_input in session.get_inputs()]
        settings = {"threads": session.get_session_options().intra_op_num_threads, "precision": dtype}
        # A `Session` holds a function that runs the model, and the settings that the record stores.
        return Session(lambda arrays: session.run(None, dict(zip(names, arrays, strict=True))), settings)

    def quantise(self, source: Path, target: Path, batches: Sequence[Arrays]) -> None:
        """Write `source` as an int8 model to `target`. Each batch is one call's inputs, for calibrating the ranges."""
        self.import_library()
        quantization = library("onnxruntime.quantization")
        names = [model_input.name for model_input in inputs_of(read_graph(source).graph)]
        feeds = (dict(zip(names, batch, strict=True)) for batch in batches)
        calibration_reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        # The pattern also matches the second file of a model that keeps its weights apart.
        is_large = sum(file.stat().st_size for file in source.parent.glob(f"{source.name}*")) > _MAX_SINGLE_FILE_BYTES
        # The quantiser prints tips as warnings of the root logger.
        logging.getLogger().setLevel(logging.ERROR)
        with TemporaryDirectory(dir=target.parent) as scratch:
            preprocessed = Path(scratch, "ready.onnx")
            quantization.quant_pre_process(
                source, preprocessed, skip_symbolic_shape=True, save_as_external_data=is_large
            )
            quantization.quantize_static(
                preprocessed,
                target,
                calibration_reader,
                per_channel=True,
                # This limits weights to 7 bits. A processor without VNNI (x86's int8 dot product) adds pairs of
                # products in 16 bits, which 8-bit weights could overflow.
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                use_external_data_format=is_large,
            )
        _keep_states_in_float(target)
        # This clears the file's comments, in which the exporter quotes source code with its paths.
        remove_notes(target)


# The harness finds this file's runtime under this name.
RUNTIME = OnnxRuntime()
