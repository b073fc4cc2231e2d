"""All that a built model holds: a digest of it, and the size of the arrays that are no weights."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framecost.bench.host.user_files import is_users
from framecost.bench.workload.call import Call
from framecost.bench.workload.restore import quantised_weights, tensors_of

_PLAIN = (bool, int, float, complex, str, bytes, type(None), range, Enum, PurePath, np.generic, torch.dtype)
# From a layer to the helpers that it holds. Beyond lie loggers, threads and the rest of the program.
_DEEPEST = 5


def _contents(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return (
            b"" if array.dtype.hasobject or not array.size else np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        )
    if array.is_meta or array.is_nested:
        return b""
    plain = array.detach().dequantize() if array.is_quantized else array.detach().to_dense()
    return plain.resolve_conj().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()


def _is_users(value: Any) -> bool:
    return isinstance(value, FunctionType) and is_users(Path(value.__code__.co_filename))


def _of_users_classes(kind: type) -> list[Any]:
    """The methods and shared values that the user's code gives to a class."""
    bases = (each for each in kind.__mro__ if not each.__module__.startswith(("builtins", "torch.")))
    own = (vars(each) for each in bases if any(map(_is_users, vars(each).values())))
    return [value for each in own for name, value in each.items() if not name.startswith("__") or _is_users(value)]


def _members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        # Hooks are kept under running numbers.
        return [each for key, item in value.items() for each in ([item] if callable(item) else [key, item])]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(repr(member) for member in value if isinstance(member, _PLAIN))
    if isinstance(value, FunctionType):
        filled = [cell.cell_contents for cell in value.__closure__ or () if not repr(cell).endswith(": empty>")]
        names = value.__code__.co_names if _is_users(value) else ()
        return [value.__qualname__, value.__defaults__, *filled, *map(value.__globals__.get, names)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, torch.jit.ScriptModule):
        constants = value.code_with_constants if hasattr(value, "code") else None
        return [value.state_dict(), *([constants[0], constants[1].const_mapping] if constants else [])]
    if isinstance(value, type | ModuleType | MethodType) or type(value).__module__ in ("logging", "threading"):
        return []
    packed = quantised_weights(value) if isinstance(value, nn.Module) else ()
    return [getattr(value, "__dict__", None), *packed, *_of_users_classes(type(value))]


def _walk(value: Any, members: Callable[[Any], list[Any]], seen: dict[int, Any], depth: int = 0) -> Iterator[Any]:
    """The value and all that it holds, with each object once."""
    if isinstance(value, _PLAIN):
        yield value
    elif id(value) not in seen and (depth < _DEEPEST or isinstance(value, Tensor | nn.Module)):
        seen[id(value)] = value
        yield value
        for member in () if isinstance(value, Tensor | np.ndarray) else members(value):
            yield from _walk(member, members, seen, 0 if isinstance(value, nn.Module) else depth + 1)


def identity_of(*values: Any) -> str:
    """A digest of modules and other values. It changes with whatever a factory read into them, by whatever means."""
    digest = hashlib.sha256()
    for value in _walk(values, _members, {}):
        digest.update((ascii(value) if isinstance(value, _PLAIN) else type(value).__qualname__).encode())
        if isinstance(value, Tensor | np.ndarray):
            digest.update(f"{value.dtype} {getattr(value, 'is_nested', False) or tuple(value.shape)}".encode())
            digest.update(_contents(value))
    return digest.hexdigest()[:16]


def _members_in_memory(value: Any) -> list[Any]:
    """List a value's members, unless it is a scripted or quantised layer, which would copy its weights to show them."""
    makes_copies = isinstance(value, torch.jit.ScriptModule) or (
        isinstance(value, nn.Module) and quantised_weights(value)
    )
    return [] if makes_copies else _members(value)


def loose_bytes(call: Call) -> int:
    """The size of the arrays and tensors that a module can reach, beside its own tensors and its inputs."""

    def memory(array: Any) -> tuple[int, int]:
        if isinstance(array, np.ndarray):
            whole = array.base if isinstance(array.base, np.ndarray) else array
            return whole.ctypes.data, 0 if isinstance(whole, np.memmap) else whole.nbytes
        is_plain = type(array) in (Tensor, nn.Parameter) and array.layout == torch.strided and array.is_cpu
        return (array.untyped_storage().data_ptr(), array.untyped_storage().nbytes()) if is_plain else (0, 0)

    arrays = (each for each in _walk(call.module, _members_in_memory, {}) if isinstance(each, Tensor | np.ndarray))
    known = dict(map(memory, [*tensors_of(call.module), *call.tensors()]))
    return sum(size for address, size in dict(map(memory, arrays)).items() if address not in known)
