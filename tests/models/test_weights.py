import argparse
import dbm.dumb
import json
import os
import pathlib
from collections import deque
from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import case_of
from torch import nn

from framecost import InputError
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.planning.fingerprint import code_digest
from framecost.bench.planning.plan import with_baselines
from framecost.models.parts.framewise import EachFrame
from framecost.models.registry import select
from framecost.models.weights import load_weights


def network(classes=3):
    return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, classes))


def parallel(state):
    return {f"module.{key}": value for key, value in state.items()}


class Losses(list):
    pass


class HistoryBuffer:
    def __init__(self):
        self.history = np.zeros(2)

    def __setstate__(self, state):
        raise AssertionError("Code from a checkpoint ran.")


WAYS = {
    "plain": lambda state: state,
    "parallel": parallel,
    "compiled": lambda state: {f"_orig_mod.{key}": value for key, value in parallel(state).items()},
    "state_dict": lambda state: {"epoch": 3, "best": np.float64(0.7), "state_dict": parallel(state)},
    "model": lambda state: {"args": argparse.Namespace(data=pathlib.Path("x")), "model": state, "optimizer": {}},
    "lightning": lambda state: {
        "state_dict": {f"model.{k}": v for k, v in state.items()} | {"loss.weight": torch.ones(3)}
    },
    "slowfast": lambda state: {"model_state": state, "optimizer_state": {"state": {}}, "cfg": "TRAIN: {}"},
    "own list": lambda state: {"model": state, "losses": Losses([1, 2])},
    "inner average": lambda state: {
        f"{p}.{k}": v + n for n, p in enumerate(("backbone", "ema")) for k, v in state.items()
    },
    "any key": lambda state: {"classifier": state, "epoch": 3},
    "average": lambda state: {"model": state, "ema": {key: value + 1 for key, value in state.items()}},
    "mmengine": lambda state: {"state_dict": state, "message_hub": {"loss": HistoryBuffer(), "lr": deque([1])}},
    "old": lambda state: {key: value for key, value in state.items() if "num_batches" not in key},
}


def assert_loads(file, trained, fresh=None):
    fresh = fresh or network()
    load_weights(fresh, str(file))
    torch.testing.assert_close(list(fresh.parameters()), list(trained.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_loads_as_people_save_it(tmp_path, way, zipped):
    trained = network()
    torch.save(WAYS[way](trained.state_dict()), tmp_path / "w.pth.tar", _use_new_zipfile_serialization=zipped)
    assert_loads(tmp_path / "w.pth.tar", trained)


def test_safetensors_load_with_tied_weights_and_inside_our_wrapper(tmp_path):
    def tied():
        layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        layers[1].weight = layers[0].weight
        return layers

    safetensors.torch.save_model(trained := tied(), tmp_path / "w.safetensors")
    assert_loads(tmp_path / "w.safetensors", trained, EachFrame(tied()))


def test_a_scalar_of_numpy_1(tmp_path):
    trained, file = network(), tmp_path / "w.pt"
    torch.save({"model": trained.state_dict(), "best": np.float64(0.7)}, file, _use_new_zipfile_serialization=False)
    file.write_bytes(file.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert_loads(file, trained)


@pytest.mark.parametrize("given", ["", "model.safetensors.index.json", "0.bias.safetensors"])
def test_shards_load_together_and_a_missing_one_is_named(tmp_path, given):
    trained = network()
    for key, value in trained.state_dict().items():
        safetensors.torch.save_file({key: value}, tmp_path / f"{key}.safetensors")
    index = {"weight_map": {key: f"{key}.safetensors" for key in trained.state_dict()}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_loads(tmp_path / given, trained)
    (tmp_path / "2.bias.safetensors").unlink()
    with pytest.raises(InputError, match=r"2\.bias\.safetensors: it is missing"):
        assert_loads(tmp_path / given, trained)


def test_two_sets_of_weights_that_fit_are_not_chosen_between(tmp_path):
    torch.save({"student": network().state_dict(), "teacher": network().state_dict()}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="student, teacher"):
        load_weights(network(), str(tmp_path / "w.pt"))


def test_a_sound_file_that_cannot_be_read_is_not_called_damaged(tmp_path):
    torch.save(network().state_dict(), tmp_path / "new.pt", pickle_protocol=4)
    torch.jit.save(torch.jit.script(network()), tmp_path / "script.pt")
    for name, cause in (("new.pt", "pickle protocol 4"), ("script.pt", "TorchScript")):
        with pytest.raises(InputError, match=cause):
            load_weights(network(), str(tmp_path / name))


def test_a_whole_pickled_model_is_refused(tmp_path):
    torch.save(network(), tmp_path / "w.pt")
    with pytest.raises(InputError, match="pickled code"):
        load_weights(network(), str(tmp_path / "w.pt"))


@pytest.mark.parametrize("function", [os.mkdir, dbm.dumb.open])
def test_pickled_code_never_runs(tmp_path, function):
    class Trap:
        def __reduce__(self):
            return function, (str(tmp_path / "ran"),)

    trained = network()
    torch.save({"state_dict": trained.state_dict(), "extra": Trap()}, tmp_path / "w.pt")
    # torch allows no stand-in for what is in `os`.
    with pytest.raises(InputError, match="pickled code") if function is os.mkdir else nullcontext():
        assert_loads(tmp_path / "w.pt", trained)
    assert not list(tmp_path.glob("ran*"))


def test_keys_that_do_not_fit_are_listed_and_nothing_is_loaded(tmp_path):
    state, fresh = network(5).state_dict(), network()
    state["first.bias"] = state.pop("0.bias")
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(InputError) as refused:
        load_weights(fresh, str(tmp_path / "w.pt"))
    for part in ("Missing from the file: 0.bias.", "Not in the model: first.bias.", "2.bias ([5] in the file, [3] in"):
        assert part in str(refused.value)
    assert not fresh[0].weight.equal(state["0.weight"])


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_file_that_is_no_checkpoint(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="damaged, or no checkpoint"):
        load_weights(network(), str(tmp_path / name))


def test_weights_reach_the_model_that_they_name_and_are_part_of_its_key(tmp_path):
    file = tmp_path / "epoch=9.ckpt"
    file.write_bytes(b"1")
    cases = cases_for(select(["shift", "lstm", "pool-avg"]), Request(weights=[f"shift={file}", f"pool-avg={file}"]))
    assert [case.weights for case in cases] == [str(file), None, str(file)]
    assert set(with_baselines(cases, None).values()) == {cases[2]}
    before = code_digest(cases[0])
    file.write_bytes(b"22")
    assert code_digest(cases[0]) != before


@pytest.mark.parametrize(("given", "message"), [("pretrained", "only hf:"), ("shfit=w.pt", "Did you mean shift")])
def test_weights_that_cannot_be_meant(given, message):
    with pytest.raises(InputError, match=message):
        case_of("shift", weights=[given])


def test_a_flipped_bit_is_damage(tmp_path):
    module, file = nn.Linear(64, 64), tmp_path / "w.pt"
    torch.save(module.state_dict(), file)
    data = bytearray(file.read_bytes())
    data[data.index(module.weight.detach().numpy().tobytes()) + 99] ^= 1
    file.write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        load_weights(module, str(file))
