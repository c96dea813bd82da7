"""PyTorch's tensors as the runtime sees them."""

import ctypes
import io
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._native import DTYPES, View
from ._fallback import Unsupported

NUMBERS = {getattr(torch, name): number for name, number in DTYPES.items()}
DTYPES_BY_NUMBER = {number: dtype for dtype, number in NUMBERS.items()}
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
#: The boundary on which the runtime needs a bound tensor to start.
ALIGNMENT = 64


def get_dtype_number(dtype: torch.dtype) -> int:
    if dtype not in NUMBERS:
        raise Unsupported(f"a tensor of {dtype}")
    return NUMBERS[dtype]


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    )


def view_of(name: str, tensor: torch.Tensor) -> View:
    return View(name, NUMBERS[tensor.dtype], tensor.shape, tensor.data_ptr())


def to_bytes(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().cpu().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def make_bindable(tensor: torch.Tensor, keeps_strides: bool) -> torch.Tensor:
    """The tensor's elements, dense and aligned.

    One that is strided, or mapped from an odd place in a file, is moved into memory of its own. A part of a larger
    array, such as DeepSpeed's flat buffer, has to stay a part of it, and so gets a copy. So does one that
    `keeps_strides`, as a fused optimizer needs of a weight whose moments it has already.
    """
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor.data
    with torch.inference_mode(False):
        dense, storage = tensor.data.clone(memory_format=torch.contiguous_format), tensor.untyped_storage()
        is_alone = storage.nbytes() <= tensor.nbytes or not storage.resizable()
        if is_alone and (tensor.is_contiguous() or not keeps_strides):
            tensor.data = dense
    return dense


def refuse_overlaps(tensors: Mapping[str, torch.Tensor]) -> None:
    """A program updates all its states at once."""
    spans = sorted((tensor.data_ptr(), tensor.nbytes, name) for name, tensor in tensors.items() if tensor.numel())
    for (start, size, name), (later_start, _, later) in itertools.pairwise(spans):
        if later_start < start + size:
            raise Unsupported(f"an update of {name} and {later}, which share their memory")


def to_npz(tensors: Mapping[str, torch.Tensor]) -> bytes:
    file = io.BytesIO()
    arrays: Any = {n: (t.float() if t.dtype == torch.bfloat16 else t).numpy(force=True) for n, t in tensors.items()}
    np.savez(file, **arrays)
    return file.getvalue()
