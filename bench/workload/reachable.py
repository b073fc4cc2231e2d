"""Walk through all the objects that a module can reach, to take a digest of them or to add up their memory."""

import gc
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from framecost.bench.host.user_code import CACHED_FUNCTION, is_users_file
from framecost.bench.workload.call import Call
from framecost.bench.workload.holdings import quantised_weights, stored_tensors_of
from framecost.bench.workload.stored_weights import is_wrapper, stored_parts

# A value of these types holds no other values, and its repr describes it fully.
_LEAF_TYPES = (bool, int, float, complex, str, bytes, type(None), range, Enum, PurePath, np.generic, torch.dtype)
_CONTAINER_TYPES = (dict, list, tuple, deque, set, frozenset)
# The walk follows this many references from each layer. That is enough to reach the layer's helper objects, and too few
# to reach loggers, threads and the rest of the program.
_MAX_DEPTH = 5


def _bytes_of(array: Any) -> Any:
    """Give a buffer with the values of a tensor or a NumPy array. It is empty if the values cannot be read as bytes."""
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject or array.size == 0:
            return b""
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    # A hook or a global may have kept a fake tensor, which has no values, from a count.
    if array.is_meta or array.is_nested or is_wrapper(array) or isinstance(array, FakeTensor):
        return b""
    dense = array.detach().dequantize() if array.is_quantized else array.detach().to_dense()
    flat = dense.resolve_conj().cpu().reshape(-1).contiguous()
    # A single element is contiguous with any stride, but can be viewed as bytes only with a stride of 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def is_user_function(value: Any) -> bool:
    """Whether the value is a function from one of the user's own files, and not from a library."""
    return isinstance(value, FunctionType) and is_users_file(value.__code__.co_filename)


def is_users_cache(value: Any) -> bool:
    """Whether the value is one of the user's functions under `functools.lru_cache` or `functools.cache`."""
    return isinstance(value, CACHED_FUNCTION) and is_user_function(value.__wrapped__)


def _user_class_attributes(cls: type) -> list[Any]:
    """List the methods and class attributes that the user wrote, in this class and in its base classes."""
    attributes = []
    for base in cls.__mro__:
        if base.__module__.startswith(("builtins", "torch.")):
            continue
        # A class is taken to be the user's if the user wrote any of its methods.
        if any(map(is_user_function, vars(base).values())):
            for name, value in vars(base).items():
                if not name.startswith("__") or is_user_function(value):
                    attributes.append(value)
    return attributes


def closure_of(function: FunctionType) -> list[Any]:
    """List the values of the outer variables that a function uses."""
    # Reading a cell raises an error if its variable has no value yet.
    return [cell.cell_contents for cell in function.__closure__ or () if not repr(cell).endswith(": empty>")]


def _function_members(function: FunctionType) -> list[Any]:
    """List a function's name, defaults and closure. For the user's own function, add the globals that it names."""
    members = [function.__qualname__, function.__defaults__, *closure_of(function)]
    if is_user_function(function):
        members += [function.__globals__.get(name) for name in function.__code__.co_names]
    return members


def _members(value: Any) -> list[Any]:
    """List the values that an object holds directly."""
    if isinstance(value, Mapping):
        members = []
        for key, item in value.items():
            # torch keeps hooks in dicts whose keys come from a global counter, and so differ between two builds of one
            # model. So a callable's key is left out.
            members += [item] if callable(item) else [key, item]
        return members
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, set | frozenset):
        # A set's order differs between processes, so its members are sorted by their repr. Only members of _LEAF_TYPES
        # are listed, since another object's repr may hold its address.
        return sorted(repr(member) for member in value if isinstance(member, _LEAF_TYPES))
    if isinstance(value, FunctionType):
        return _function_members(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, torch.jit.ScriptModule):
        # A scripted module without a `forward` has no code.
        if not hasattr(value, "code"):
            return [value.state_dict()]
        # This gives the TorchScript source, and the values of the constants that the source refers to by name.
        code, constants = value.code_with_constants
        return [value.state_dict(), code, constants.const_mapping]
    # These lead out of the model, into objects that the whole program shares.
    if isinstance(value, type | ModuleType | MethodType) or type(value).__module__ in ("logging", "threading"):
        return []
    # A quantised layer keeps its weights packed, where its __dict__ does not show them.
    packed_weights = quantised_weights(value) if isinstance(value, nn.Module) else ()
    # A class with __slots__ keeps its attributes outside any __dict__.
    attributes = vars(type(value)) if hasattr(type(value), "__slots__") else {}
    in_slots = [getattr(value, name, None) for name, each in attributes.items() if type(each) is MemberDescriptorType]
    return [getattr(value, "__dict__", None), *in_slots, *packed_weights, *_user_class_attributes(type(value))]


def _walk(value: Any, members_of: Callable[[Any], list[Any]], seen: dict[int, Any], depth: int = 0) -> Iterator[Any]:
    """Yield the value and all that it holds, with each object once.

    `members_of` lists what an object holds directly. `seen` maps the id of each object so far to that object. `depth`
    is the number of references that have been followed since the last nn.Module.
    """
    if isinstance(value, _LEAF_TYPES):
        yield value
        return
    is_too_deep = depth >= _MAX_DEPTH and not isinstance(value, Tensor | nn.Module)
    if id(value) in seen or is_too_deep:
        return
    # `seen` keeps the object alive, so that no later object can get its id.
    seen[id(value)] = value
    yield value
    if isinstance(value, Tensor):
        # A quantised weight keeps its scales, and perhaps its values, in other tensors.
        for part in stored_parts([value]):
            yield from _walk(part, members_of, seen)
    if isinstance(value, Tensor | np.ndarray):
        return
    for member in members_of(value):
        yield from _walk(member, members_of, seen, 0 if isinstance(value, nn.Module) else depth + 1)


def digest_objects(*values: Any) -> str:
    """Take a digest of modules and other values.

    The digest changes with whatever a factory has put into them, whether that came from a file, from the environment or
    from the factory's code.
    """
    digest = hashlib.sha256()
    for value in _walk(values, _members, seen={}):
        digest.update((ascii(value) if isinstance(value, _LEAF_TYPES) else type(value).__qualname__).encode())
        if isinstance(value, Tensor | np.ndarray):
            # A nested tensor has no single shape, so it is described only by being nested.
            is_nested = getattr(value, "is_nested", False)
            digest.update(f"{value.dtype} {is_nested or tuple(value.shape)}".encode())
            digest.update(_bytes_of(value))
    return digest.hexdigest()[:16]


def _contents(container: Any) -> list[Any]:
    """List what a container holds, with the contents of each container in it, however deep."""
    contents = []
    waiting = [container]
    seen_ids = set()
    while waiting:
        value = waiting.pop()
        if not isinstance(value, _CONTAINER_TYPES):
            contents.append(value)
        elif id(value) not in seen_ids:
            seen_ids.add(id(value))
            # Each layer has a dozen empty dicts for hooks, which would only slow the walk.
            if value or not isinstance(value, dict):
                contents.append(value)
            waiting += [*value.keys(), *value.values()] if isinstance(value, dict) else value
    return contents


def _names_in(code: CodeType) -> list[str]:
    """List the globals and attributes that code names, also in its comprehensions and inner functions."""
    inner_code = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for inner in inner_code for name in _names_in(inner))]


def _named_globals(function: FunctionType) -> list[Any]:
    """List the globals that a function names, also those of the user's other files, as in `utils.TABLE`."""
    names = _names_in(function.__code__)
    values = [function.__globals__.get(name) for name in names]
    seen_modules = set()
    # The list grows while it is read, so that `package.utils.TABLE` is found too.
    for value in values:
        if isinstance(value, ModuleType) and value not in seen_modules:
            seen_modules.add(value)
            file = vars(value).get("__file__")
            # A package without a file is a folder that has no __init__.py.
            is_followed = "__path__" in vars(value) if file is None else is_users_file(file)
            if is_followed:
                values += [vars(value).get(name) for name in names]
    return values


def _members_with_memory(value: Any) -> list[Any]:
    """List the values in which an object may hold memory.

    A scripted or quantised layer gets none, since listing its weights would copy them.
    """
    if isinstance(value, torch.jit.ScriptModule) or (isinstance(value, nn.Module) and quantised_weights(value)):
        return []
    if isinstance(value, _CONTAINER_TYPES):
        return _contents(value)
    # A bound method keeps its object alive.
    if isinstance(value, MethodType) and is_user_function(value.__func__):
        return [value.__self__]
    if is_user_function(value):
        return [*_members(value), *_named_globals(value), vars(value)]
    # Such a function shows its stored results only to the garbage collector.
    if is_users_cache(value):
        return gc.get_referents(value)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return _members(value)


def _sizes_by_address(arrays: Iterable[Any]) -> dict[int, int]:
    """Map the address of each array's or tensor's buffer to its bytes, so that views of one buffer count once.

    Only ordinary memory counts. That leaves out memory-mapped files, sparse tensors, subclasses of Tensor other than
    Parameter, and tensors on a GPU.
    """
    sizes = {}
    for array in arrays:
        if isinstance(array, np.ndarray):
            owner = array.base if isinstance(array.base, np.ndarray) else array
            sizes[owner.ctypes.data] = 0 if isinstance(owner, np.memmap) else owner.nbytes
        elif type(array) in (Tensor, nn.Parameter) and array.layout == torch.strided and array.is_cpu:
            storage = array.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
    return sizes


def reachable_values(holder: Callable[..., Any]) -> Iterator[Any]:
    """Yield all that a module or a function holds: in layers, containers and helper objects, and in users' globals."""
    return _walk(holder, _members_with_memory, seen={})


def other_array_bytes(call: Call) -> int:
    """Add up the arrays and tensors that the call's module can reach, other than its own tensors and its inputs."""
    reachable = reachable_values(call.module)
    sizes = _sizes_by_address(value for value in reachable if isinstance(value, Tensor | np.ndarray))
    already_counted = _sizes_by_address([*stored_tensors_of(call.module), *call.tensors()])
    return sum(size for address, size in sizes.items() if address not in already_counted)
