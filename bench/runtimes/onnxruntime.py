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

_ERRORS_ONLY = 3
_LARGEST_SINGLE_FILE = 2e9


def _unround_states(file: Path) -> None:
    """Hand a stream's state on as it was computed. Rounded to 8 bits in each step, a mean would stop moving."""
    model = read_graph(file)
    makers = {name: node for node in model.graph.node for name in node.output}
    for name in (output.name for output in model.graph.output if output.name.startswith("next_state_")):
        node = makers.get(name)
        if node and node.op_type == "DequantizeLinear" and (rounding := makers.get(node.input[0])):
            for each in model.graph.node:
                each.input[:] = [f"{name}_rounded" if given == name else given for given in each.input]
            node.output[0] = f"{name}_rounded"
            model.graph.node.add(op_type="Identity", input=rounding.input[:1], output=[name])
    file.write_bytes(model.SerializeToString())


class OnnxRuntime(ExportRuntime):
    title, dtypes, quantised_suffix = "ONNX Runtime", ("float32", "int8"), ".onnx"

    def import_library(self) -> Any:
        keep_telemetry_off()
        runtime = library("onnxruntime", "onnxruntime")
        # Releases that have no variable for it have this call.
        runtime.disable_telemetry_events()
        runtime.set_default_logger_severity(_ERRORS_ONLY)
        return runtime

    def load(self, file: Path, threads: int, dtype: str) -> Session:
        runtime = self.import_library()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        session = runtime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        settings = {"threads": session.get_session_options().intra_op_num_threads, "precision": dtype}
        return Session(lambda arrays: session.run(None, dict(zip(names, arrays, strict=True))), settings)

    def quantise(self, source: Path, target: Path, batches: Sequence[Arrays]) -> None:
        self.import_library()
        tools, names = library("onnxruntime.quantization"), [each.name for each in inputs_of(read_graph(source).graph)]
        feeds = (dict(zip(names, batch, strict=True)) for batch in batches)
        is_large = sum(file.stat().st_size for file in source.parent.glob(f"{source.name}*")) > _LARGEST_SINGLE_FILE
        # It advises through the root logger.
        logging.getLogger().setLevel(logging.ERROR)
        with TemporaryDirectory(dir=target.parent) as scratch:
            tools.quant_pre_process(
                source, ready := Path(scratch, "ready.onnx"), skip_symbolic_shape=True, save_as_external_data=is_large
            )
            tools.quantize_static(
                ready,
                target,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                per_channel=True,
                # Weights of 7 bits, or pairs of products would saturate on processors without VNNI.
                reduce_range=True,
                activation_type=tools.QuantType.QUInt8,
                use_external_data_format=is_large,
            )
        _unround_states(target)
        remove_notes(target)


RUNTIME = OnnxRuntime()
