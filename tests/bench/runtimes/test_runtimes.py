"""Exported models on ONNX Runtime and OpenVINO."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from helpers import case_of, commit, write
from onnx import TensorProto, helper, numpy_helper
from shipped import error_as_shipped
from torch import nn
from videos import make_video

import framecost
from framecost.bench.counting.cases import counts_of
from framecost.bench.evaluation import predicting
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.planning.resolve import resolve_here
from framecost.bench.runtimes import export_runtimes, runtime_of
from framecost.bench.runtimes.exported import ExportRuntime, Session, _stream_error
from framecost.bench.studies.exporting import check_export
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.workload.build import build
from framecost.bench.workload.call import FlatCallModule
from framecost.bench.workload.export import export_case, other_clip, stem_of
from framecost.bench.workload.footage import Footage
from framecost.bench.workload.outputs import largest_error
from framecost.models.backbones.resnet import RESNETS, ResNetConfig
from framecost.models.backbones.vit import VITS, ViTConfig
from framecost.models.parts.framewise import pool_step
from framecost.models.registry import entries

EXPORT_RUNTIMES = pytest.mark.parametrize("runtime", export_runtimes())
SHAPE = (1, 3, 6, 8, 8)
NETS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv3d(3, 16, 3), nn.Linear(16, 5)
    def forward(self, clip):
        return self.head(self.conv(clip).relu().mean((2, 3, 4)))

class Branching(Net):
    def forward(self, clip):
        return super().forward(clip if clip.sum() > 0 else -clip)

class Normalising(Net):
    def forward(self, clip):
        # torchvision's `normalize` checks its constants in this way.
        deviation = torch.as_tensor([0.2, 0.3, 0.4], dtype=clip.dtype, device=clip.device)
        if (deviation == 0).any():
            raise ValueError
        return super().forward(clip / deviation.view(3, 1, 1, 1))

class RarelyBranching(Net):
    def forward(self, clip):
        return super().forward(clip / 255 if clip.max() > 100 else clip)

class Backwards(Net):
    def forward(self, clip):
        return super().forward(clip.flip(2) if torch.compiler.is_exporting() else clip)

class Large(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(16, 4000), nn.ReLU(), nn.Linear(4000, 4000))
"""


@pytest.fixture
def net(own_case):
    exec(NETS, classes := {})
    return lambda name: own_case(lambda: classes[name](), frames=4)


def checked(case, folder, videos=()):
    export_case(case, folder)
    return check_export(case, folder, Footage.of(list(videos), [case]))


def timed_answer(case, folder, clip):
    timeable = ReadyWorkload(case, build(case), [])
    timeable.prepare(exports=folder)
    return timeable.call.module(clip)[0], timeable.setup().backend


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@EXPORT_RUNTIMES
@torch.no_grad()
def test_the_timed_call_gives_torchs_answer_with_the_threads_and_precision_asked(net, exports, runtime):
    case, clip = net("Net").but(runtime=runtime, threads=1), torch.randn(1, 3, 4, 16, 16)
    assert checked(case, exports).output_error < 1e-5
    output, settings = timed_answer(case, exports, clip)
    # bfloat16 would be off by a hundredth.
    torch.testing.assert_close(output, build(case).module(clip), rtol=1e-5, atol=1e-6)
    assert (settings[f"{runtime}_threads"], settings[f"{runtime}_precision"]) == (1, "float32")


@EXPORT_RUNTIMES
def test_int8_has_whole_number_weights_and_a_small_error(net, tmp_path, runtime):
    exports = tmp_path
    make_video(tmp_path / "clip.mp4")
    case = net("Net").but(runtime=runtime, dtype="int8", threads=1)
    found = checked(case, exports, [tmp_path / "clip.mp4"])
    assert 1e-5 < found.output_error < 0.1
    assert found.calibrated_on == "16 real clips"
    if runtime == "openvino":
        assert 'element_type="i8" shape="16, 3, 3, 3, 3"' in (exports / found.exported_file).read_text()
    else:
        kinds = {
            tuple(each.dims): each.data_type for each in onnx.load(exports / found.exported_file).graph.initializer
        }
        assert kinds[16, 3, 3, 3, 3] == TensorProto.INT8


def test_int8_from_synthetic_clips_has_no_file_and_no_error(net, exports):
    found = checked(net("Net").but(runtime="onnxruntime", dtype="int8", threads=1), exports)
    assert (found.calibrated_on, found.exported_file, found.output_error) == ("4 synthetic clips", None, None)


@EXPORT_RUNTIMES
def test_int8_neither_saturates_nor_cuts_off_the_brightest_clip(tmp_path, runtime):
    """Two products of 255 and 127 would pass 32,767, in which processors without VNNI add them."""
    library, source = runtime_of(case_of("lstm").but(runtime=runtime)), Path(graph_file(tmp_path / "a.onnx", SHAPE))
    clips = [np.full(SHAPE, level, "f") for level in (0.1, 0.2, 1)]
    library.quantise(source, target := tmp_path / f"b{library.quantised_suffix}", [[clip] for clip in clips])
    # A kernel of 9 ones, and a head of 4.
    np.testing.assert_allclose(library.load(target, 1, "int8").run(clips[-1:])[0], 36, rtol=0.03)
    if runtime == "onnxruntime":
        stored = [numpy_helper.to_array(each) for each in onnx.load(target).graph.initializer]
        assert max(abs(each).max() for each in stored if each.dtype == np.int8) == 64


def test_no_video_is_scored_by_the_int8_model_that_saw_it(net, monkeypatch):
    case, files = net("Net").but(runtime="onnxruntime", dtype="int8"), [Path(f"{n}.mp4") for n in range(50)]
    footage = Footage.of(files, [case])
    monkeypatch.setattr(predicting, "_classifier", lambda *_: SimpleNamespace(module=footage.files))
    monkeypatch.setattr(predicting, "_recalibrated_modules", {})
    monkeypatch.setattr(ExportRuntime, "calibrated_on", lambda self, case, folder, other: other.files)
    setup = predicting.PredictionSetup(case, Path(), footage, (1, 1), None)
    seen = {file: predicting._module_for(file, setup) for file in files}
    assert all(len(calibration) == 16 and file not in calibration for file, calibration in seen.items())


def test_a_branch_on_constants_exports_without_a_word(net, tmp_path, capfd):
    assert checked(net("Normalising").but(runtime="onnxruntime"), tmp_path).output_error < 1e-5
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Branching", "could not export it"),
        ("RarelyBranching", "could not export it"),
        ("Backwards", "export is wrong"),
    ],
)
def test_a_failed_or_wrong_export_names_its_cause(net, tmp_path, name, cause):
    with pytest.raises(framecost.InputError, match=cause):
        checked(net(name).but(runtime="onnxruntime"), tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "int8"}, "--runtime onnxruntime or openvino"),
        ({"runtime": "onnxruntime", "dtype": "bfloat16"}, "no bfloat16"),
        ({"runtime": "openvino", "mode": "train"}, "runs inference"),
        ({"runtime": "openvino", "device": "cuda"}, "--device cpu"),
    ],
)
def test_what_a_runtime_cannot_do_is_refused_before_any_work(changes, message):
    with pytest.raises(framecost.InputError, match=message):
        counts_of(case_of("lstm").but(**changes))


def test_the_error_is_a_share_of_the_largest_output():
    expected = [torch.tensor([1.0, -4.0, float("-inf")]), torch.tensor([100.0])]
    assert largest_error(expected, [torch.tensor([2.0, -4.0, float("-inf")]), torch.tensor([101.0])]) == 0.25
    assert largest_error(expected[1:], [torch.tensor([float("nan")])]) == float("inf")


@pytest.fixture
def narrow_backbones(monkeypatch):
    monkeypatch.setitem(VITS, "vit-s16", ViTConfig(width=32, heads=2, depth=2))
    monkeypatch.setitem(RESNETS, "resnet18", ResNetConfig((1, 1, 1, 1), bottleneck=False, width=8))
    monkeypatch.setitem(RESNETS, "resnet50", ResNetConfig((1, 1, 1, 1), bottleneck=True, width=8))


CAUSAL = {"options": {"causal": True}}
FORMS = [(name, {}, "inference") for name, entry in entries().items() if not entry.publication]
FORMS += [
    ("shift", {"options": {"shift": way}, "backbones": ["resnet50"], "batch": 2}, "inference")
    for way in ("inplace", "fused")
]
FORMS += [(name, {}, "stream") for name in ("pool-avg", "pool-max", "lstm", "conv-lstm", "attention-causal", "conv3d")]
FORMS += [("attention-chunk-causal", {}, "stream")]
FORMS += [(name, CAUSAL, "stream") for name in ("shift", "conv1d", "state-space")]


@pytest.mark.slow
@pytest.mark.usefixtures("narrow_backbones")
@pytest.mark.parametrize(("name", "request_", "mode"), FORMS)
def test_every_approach_exports_correctly_by_either_exporter(tmp_path, name, request_, mode):
    case = case_of(name, frames=5, size=32, classes=7, threads=1, **request_).but(mode=mode)
    for runtime in export_runtimes():
        assert checked(case.but(runtime=runtime), tmp_path).output_error < 2e-5
    if mode == "stream":
        assert error_as_shipped(case, tmp_path, frames=40) < 1e-4

    # The same check, on a file from the tracing exporter.
    with torch.no_grad():
        call = build(case).call()
        inputs = tuple(tensor.clone() for tensor in call.tensors())
        # It has no RMS norm, and says so.
        with pytest.raises(RuntimeError, match="rms_norm") if name == "state-space" else contextlib.nullcontext():
            torch.onnx.export(FlatCallModule(call).eval(), inputs, tmp_path / f"{stem_of(case)}.onnx", dynamo=False)
    assert check_export(case.but(runtime="onnxruntime"), tmp_path, Footage()).output_error < 2e-5


@pytest.mark.slow
@pytest.mark.usefixtures("narrow_backbones")
@torch.no_grad()
def test_an_exported_stream_carries_its_own_state(tmp_path):
    case = case_of("shift", size=32, threads=1, **CAUSAL).but(mode="stream", runtime="openvino")
    checked(case, tmp_path)
    assert "ScatterND" not in {node.op_type for node in onnx.load(tmp_path / f"{stem_of(case)}.onnx").graph.node}
    timeable, plain = ReadyWorkload(case, build(case), []), build(case).plain
    timeable.prepare(exports=tmp_path)
    exported, expected = None, plain.args[1]
    for frame in other_clip(case, 5).unbind(2):
        (output,), exported = timeable.call.module(frame, exported)
        answer, expected = plain.module(frame, expected)
        torch.testing.assert_close(output, answer)


@pytest.mark.slow
@EXPORT_RUNTIMES
@torch.no_grad()
def test_a_running_mean_keeps_moving_in_int8(own_case, exports, runtime):
    class Pooling(nn.Sequential):
        def step(self, frame, state):
            mean, state = pool_step(self[0](frame).mean((2, 3)), state, "avg")
            return self[1](mean), state

    case = own_case(lambda: Pooling(nn.Conv2d(3, 8, 1), nn.Linear(8, 4))).but(mode="stream", runtime=runtime, threads=1)
    checked(case := case.but(dtype="int8"), exports)
    session = runtime_of(case).load(runtime_of(case).file_of(case, exports), 1, "int8")
    state, dark = [torch.zeros(1, 8), torch.tensor(0)], -torch.ones(1, 3, 16, 16)
    for frame in [dark] * 500 + [-dark] * 500:
        _, *state = session([frame, *state])
    # The two halves cancel, and leave the convolution's bias.
    torch.testing.assert_close(state[0][0], build(case).module.model[0].bias, atol=0.03, rtol=0)


def test_a_state_that_grows_cannot_be_exported(own_case, tmp_path):
    class Hoarding(nn.Conv2d):
        def step(self, frame, state):
            state = self(frame) if state is None else torch.cat([state, self(frame)])
            return state.mean(), state

    with pytest.raises(framecost.InputError, match="shapes stay the same"):
        export_case(own_case(lambda: Hoarding(3, 2, 1)).but(mode="stream"), tmp_path)


def graph_file(path, shape, *more):
    """A 3D convolution of 3 x 1 x 1 to 4 channels, a mean, and a product to 5 classes."""
    nodes = [
        helper.make_node("Conv", ["clip", "kernel"], ["maps"]),
        helper.make_node("GlobalAveragePool", ["maps"], ["mean"]),
        helper.make_node("Flatten", ["mean"], ["features"]),
        helper.make_node("Gemm", ["features", "head"], ["scores"], transB=1),
        *more,
    ]
    weights = [
        numpy_helper.from_array(np.ones(dims, "float32"), name)
        for name, dims in (("kernel", (4, 3, 3, 1, 1)), ("head", (5, 4)))
    ]
    ends = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)
        for name, dims in (("clip", shape), ("scores", None))
    ]
    graph = helper.make_graph(nodes, "net", ends[:1], ends[1:], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), path)
    return str(path)


def graph_case(file, **request):
    asked = Request(device="cpu", **request)
    return cases_for(resolve_here(file, asked, []), asked)[0]


def test_a_graph_is_counted_at_its_own_shape_or_at_the_one_asked(tmp_path):
    fixed = graph_case(graph_file(tmp_path / "fixed.onnx", [1, 3, 6, 8, 8]))
    free = graph_case(graph_file(tmp_path / "free.onnx", ["B", 3, "T", "H", "W"]), frames=10, size=4, batch=2)
    assert (fixed.frames, fixed.size, fixed.runtime) == (6, 8, "onnxruntime")
    assert (counts_of(fixed).params, counts_of(fixed).macs) == (36 + 20, 4 * 64 * 36 + 20)
    assert counts_of(free).macs == 2 * (8 * 16 * 36 + 20)
    with pytest.raises(framecost.InputError, match="6 frames"):
        counts_of(fixed.but(frames=8))
    with pytest.raises(framecost.InputError, match=r"fixed at 1|batch"):
        counts_of(fixed.but(batch=4))


def small_graph(path, shape, nodes, opset=18, **stored):
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, axes) for n, axes in (("x", shape), ("y", None)))
    made = [helper.make_node(kind, inputs.split(), [output], **more) for kind, inputs, output, more in nodes]
    graph = helper.make_graph(made, "g", [x], [y], [numpy_helper.from_array(v, name) for name, v in stored.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), path)
    return str(path)


@pytest.mark.parametrize(
    ("shape", "first", "layouts"),
    [
        (["b", "views", 3, "t", "h", "w"], ("Squeeze", "x one", "z", {}), []),
        (list("btchw"), ("Transpose", "x", "z", {"perm": [0, 2, 1, 3, 4]}), ["BTCHW"]),
        (list("bthwc"), ("Transpose", "x", "z", {"perm": [0, 4, 1, 2, 3]}), ["BTHWC"]),
        (["bt", 3, "h", "w"], ("Identity", "x", "z", {}), ["folded"]),
    ],
)
def test_a_graph_of_four_five_or_six_axes_gets_the_clip_that_was_asked(tmp_path, shape, first, layouts):
    stored = {"w": np.ones((4, 3, *[1] * min(3, len(shape) - 2)), "f"), "one": np.array([1])}
    file = small_graph(tmp_path / "net.onnx", shape, [first, ("Conv", "z w", "y", {})], **stored)
    assert counts_of(graph_case(file, frames=8, size=32, layouts=layouts)).macs == 8 * 32 * 32 * 3 * 4


def test_an_operator_that_is_newer_than_the_formulas_is_not_free(tmp_path):
    file = small_graph(tmp_path / "net.onnx", [1, 16, 64], [("LinearAttention", "x x x", "y", {})], opset=27)
    assert counts_of(graph_case(file)).macs is None


@pytest.mark.parametrize(("added", "params"), [(np.triu(np.full((64, 64), -np.inf, "f"), 1), 64 * 64), (None, None)])
def test_a_mask_is_no_parameter_and_a_table_may_be_one(tmp_path, added, params):
    table = np.random.default_rng(0).random((64, 64), "f")
    nodes = [("MatMul", "x w", "z", {}), ("Add", "z added", "y", {})]
    file = small_graph(tmp_path / "net.onnx", [1, 64, 64], nodes, w=table, added=table if added is None else added)
    assert counts_of(graph_case(file)).params == params


def test_an_operator_without_a_formula_makes_the_macs_unknown(tmp_path):
    hidden = helper.make_node("Einsum", ["scores", "scores"], ["outer"], equation="bi,bj->ij")
    counts = counts_of(graph_case(graph_file(tmp_path / "net.onnx", [1, 3, 6, 8, 8], hidden)))
    assert (counts.params, counts.macs) == (56, None)
    assert "Einsum" in counts.doubts["counts"]


@pytest.mark.slow
@pytest.mark.usefixtures("narrow_backbones")
@pytest.mark.parametrize("name", ["lstm", "attention-divided"])
def test_an_exported_graph_has_the_macs_that_torch_counts(tmp_path, name):
    case = case_of(name, frames=5, size=32)
    export_case(case, tmp_path)
    assert counts_of(graph_case(str(tmp_path / f"{stem_of(case)}.onnx"))).macs == counts_of(case).macs


def test_a_quantised_file_is_int8_and_runs_as_it_is(tmp_path):
    from framecost.bench.runtimes.onnxruntime import RUNTIME

    plain, small = Path(graph_file(tmp_path / "net.onnx", [1, 3, 6, 8, 8])), tmp_path / "small.onnx"
    RUNTIME.quantise(plain, small, [[np.ones((1, 3, 6, 8, 8), "f")]])
    case = graph_case(str(small))
    assert (graph_case(str(plain)).dtype, case.dtype) == ("float32", "int8")
    assert RUNTIME.file_of(case, tmp_path / "exports") == small
    assert RUNTIME.check(case, tmp_path / "exports", Footage()).calibrated_on is None


def test_a_file_of_half_precision_weights_says_so(tmp_path):
    half = helper.make_node("Constant", [], ["half"], value=numpy_helper.from_array(np.ones(100, "float16")))
    counts = counts_of(graph_case(graph_file(tmp_path / "net.onnx", [1, 3, 6, 8, 8], half)))
    assert "as float16" in counts.doubts["counts"] and counts.macs == 4 * 64 * 36 + 20


def test_a_file_that_is_no_graph(tmp_path):
    (tmp_path / "net.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(framecost.InputError, match="damaged, or no ONNX model"):
        graph_case(str(tmp_path / "net.onnx"))


@pytest.mark.slow
def test_no_telemetry_is_loaded_and_no_socket_is_opened(tmp_path):
    """OpenVINO's telemetry is replaced here by a package that only notes its import."""
    write({tmp_path / "path/openvino_telemetry/__init__.py": "open('loaded', 'w'); raise ImportError"})
    environment = {key: value for key, value in os.environ.items() if key not in ("CI", "ORT_DISABLE_TELEMETRY")}
    environment |= {"PYTHONPATH": os.pathsep.join([str(tmp_path / "path"), *sys.path]), "HOME": str(tmp_path / "home")}
    (tmp_path / "home").mkdir()
    script = f"""
import os, sys, numpy, pathlib
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(3))
from framecost.bench.runtimes import onnxruntime, openvino
file = pathlib.Path({graph_file(tmp_path / "net.onnx", [1, 3, 6, 8, 8])!r})
for library in (openvino.RUNTIME, onnxruntime.RUNTIME):
    target, clip = file.with_name("small" + library.quantised_suffix), numpy.ones((1, 3, 6, 8, 8), "f")
    library.quantise(file, target, [[clip]])
    library.load(target, 1, "int8").run([clip])
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert not (tmp_path / "loaded").exists()
    assert [file for file in (tmp_path / "home").rglob("*") if file.is_file() and "matplotlib" not in str(file)] == []
    subprocess.run([sys.executable, "-c", "import openvino"], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "loaded").exists()


@pytest.mark.slow
def test_a_sweep_exports_once_keeps_the_file_and_meters_the_runtimes_memory(cli):
    counting = "\nclass Counted(Large):\n    def forward(self, clip):\n        if torch.compiler.is_exporting():\n"
    write(
        {
            "nets.py": NETS
            + counting
            + "            open('exports', 'a').write('x')\n        return super().forward(clip)"
        }
    )
    options = ["--frames", 4, "--size", 16, "--effort", "quick", "--json"]
    done = cli(
        "run", "nets.py:Counted", "nets.py:Backwards", "--runtime", "onnxruntime,openvino", "--export", "kept", *options
    )
    good, wrong = ([row for row in json.loads(done.out) if name in row["model"]] for name in ("Counted", "Backwards"))
    assert (done.status, Path("exports").read_text()) == (1, "x")
    assert [(row["status"], row["latency_ms"], "is wrong" in row["error"]) for row in wrong] == [
        ("error", None, True)
    ] * 2
    (file,) = Path("kept").glob("[!.]*")
    for row in good:
        assert (row["exported_file"], row["bytes_moved"], row["ceiling_share"]) == (file.name, None, None)
        # The weights are 64 MB.
        assert 60 < row["peak_memory_mb"] < 250
    (again,) = json.loads(cli("run", file, "--counts-only", "--json").out)
    assert (again["macs"], again["params"], again["frames"]) == (good[0]["macs"], good[0]["params"], 4)


@pytest.mark.slow
def test_a_video_and_a_gate_on_another_runtime(cli):
    commit({"nets.py": NETS})
    make_video("clip.mp4")
    shape = ["--frames", 4, "--size", 16, "--json"]
    done = cli(
        "video", "clip.mp4", "--model", "nets.py:Net", "--runtime", "onnxruntime,openvino", "--dtype", "int8", *shape
    )
    assert [(row["runtime"], row["calibrated_on"]) for row in json.loads(done.out)] == [
        (name, "16 real clips") for name in export_runtimes()
    ]
    write(
        {
            "nets.py": NETS.replace("class Net(nn.Module)", "class Right(nn.Module)").replace("(Net)", "(Right)")
            + "Net = Backwards"
        }
    )
    done = cli("gate", "nets.py:Net", "--base", "HEAD", "--runtime", "onnxruntime", "--max-time", 1, *shape)
    (row,) = json.loads(done.out)
    assert (done.status, row["gate"]["verdict"], "export is wrong" in row["error"]) == (1, "broke", True)


@pytest.mark.slow
@EXPORT_RUNTIMES
def test_kept_exports_hold_no_source_and_never_replace_each_other(cli, runtime):
    write({"nets.py": NETS})
    make_video("clip.mp4", frames=20)
    make_video("other.mp4", frames=50)
    asked = ["run", "nets.py:Net", "--runtime", runtime, "--frames", 4, "--size", 8, "--effort", "quick", "--json"]

    def kept(folder, *more):
        rows = json.loads(cli(*asked, *more, "--export", folder).out)
        return {row["dtype"]: Path(folder, row["exported_file"]).read_bytes() for row in rows}

    real = kept("ex", "--dtype", "int8", "--video", "clip.mp4")
    other = kept("ex", "--dtype", "float32,int8", "--video", "other.mp4")
    files = [file.read_bytes() for file in Path("ex").iterdir()]
    assert real["int8"] in files and len(files) == 1 + (3 if runtime == "onnxruntime" else 5)
    for private in (Path.cwd(), sys.prefix, "self.conv(clip)"):
        assert str(private).encode() not in b"".join(files)
    assert kept("elsewhere", "--dtype", "float32,int8", "--video", "other.mp4") == other


def test_a_streams_error_is_that_of_its_own_state_after_many_frames(own_case):
    class Counter(nn.Module):
        def step(self, frame, state):
            state = torch.ones(1) + (0 if state is None else state)
            return state, state

    def loses_a_hundredth(arrays):
        return [0.99 * arrays[1] + 1] * 2

    case = own_case(lambda: Counter()).but(mode="stream")
    # From 2, 300 steps count to 302, and the leaking ones to 100 - 98 * 0.99 ** 300.
    expected = 1 - (100 - 98 * 0.99**300) / 302
    assert _stream_error(Session(loses_a_hundredth, {}), build(case).plain, [other_clip(case, 1)]) == pytest.approx(
        expected, rel=1e-3
    )
