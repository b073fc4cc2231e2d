"""The key of a row: a digest of its case, of the code that builds and measures it, and of the machine.

A later command reuses a stored row only if it computes the same key.
"""

import json
import os
import sys
import uuid
from functools import cache
from importlib import import_module
from pathlib import Path
from socket import gethostname
from typing import Any

from framecost.bench.host.machine import describe_machine
from framecost.bench.planning.digests import digest_of_files, digest_of_parts
from framecost.bench.planning.sources import files_of_modules, weight_files
from framecost.bench.records.case import PRETRAINED, Case
from framecost.bench.video.folders import files_of
from framecost.home import expand_home
from framecost.models.registry import lookup

# The prefixes of the environment variables that change the speed or the kernels of torch and its libraries.
_TUNING_VARIABLES = (
    *("OMP_", "GOMP_", "MKL_", "ONEDNN_", "DNNL_", "OPENBLAS_", "ATEN_", "MALLOC_", "LD_PRELOAD"),
    *("PYTORCH_", "CUDNN_", "CUBLAS_", "CUDA_LAUNCH_BLOCKING", "NVIDIA_TF32_OVERRIDE"),
)


@cache
def _framecost_digest() -> str:
    """A digest of the harness and our models.

    The code of the reports and of the command line cannot change a measurement, so it is left out.
    """
    folders = (Path(import_module(f"framecost.{name}").__path__[0]) for name in ("bench", "models"))
    return digest_of_files(path for folder in folders for path in folder.rglob("*.py"))


@cache
def _plugin_digest(package: str) -> str:
    """A digest of the imported files of a package that registers models with framecost."""
    return digest_of_files(files_of_modules(name for name in list(sys.modules) if name.partition(".")[0] == package))


def _pretrained_digest(name: str) -> str:
    """Identify a Hugging Face model's weights: by a digest of its local folder, or else by its commit on the hub."""
    if (folder := expand_home(name)).is_dir():
        return digest_of_files(folder.iterdir())
    config = import_module("huggingface_hub").try_to_load_from_cache(name, "config.json")
    # The hub's cache keeps a model's files in a folder that is named after the commit.
    return Path(config).parent.name if isinstance(config, str) else ""


def code_digest(case: Case) -> str:
    """A digest of the harness, of the files that build the case's model, and of its weights."""
    entry = lookup(case.model)
    # `entry.code` is the digest of the files of a model that was named from outside, as in my.py:build. A user's model
    # without one was registered by a plugin's package.
    is_from_plugin = entry.origin == "user" and entry.code is None
    outside_code_digest = (
        _plugin_digest(entry.builder.__module__.partition(".")[0]) if is_from_plugin else entry.code or ""
    )
    weights = [digest_of_files(files).encode()] if (files := weight_files(case)) else []
    # PRETRAINED asks for the published weights of a Hugging Face model, whose name starts with "hf:".
    weights += [_pretrained_digest(case.model.removeprefix("hf:")).encode()] if case.weights == PRETRAINED else []
    return digest_of_parts([_framecost_digest().encode(), outside_code_digest.encode(), *weights])


@cache
def _machine_identity() -> str:
    """What tells this machine from one with the same description. It goes into a hash, and is never stored."""
    identifier = Path("/etc/machine-id")
    return gethostname() + (identifier.read_text() if identifier.exists() else str(uuid.getnode()))


def video_digest(video: str) -> str:
    """A digest of a video by sizes and times alone, since a folder of videos would take long to read."""
    return digest_of_files(files_of(Path(video)), read=False)


def key_of(case: Case, baseline: Case | None, settings: Any, node: str | None = None) -> str:
    """A digest of all that decides a case's record.

    `settings` are the command's. On a cluster, `node` identifies a kind of node, and replaces this machine's details.
    """
    parts = [(each.model_dump(), code_digest(each)) for each in (case, baseline) if each]
    tuning = {name: value for name, value in os.environ.items() if name.startswith(_TUNING_VARIABLES)}
    described = [parts, settings, node or [describe_machine(case.device).model_dump(), _machine_identity(), tuning]]
    return digest_of_parts([json.dumps(described, sort_keys=True, default=str).encode()])
