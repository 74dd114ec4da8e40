"""One kernel, `y[i] = x[i] + n` over int32, in each language that a `NativeKernel` may use."""

from __future__ import annotations

import struct
from typing import Literal

NAME = "shift"


def _spirv() -> bytes:
    """The module is assembled here, since a SPIR-V compiler may not be installed."""
    (void, word, size, triple, pointer, input_, signature, ids, entry) = range(1, 10)
    (x, y, n, label, loaded, i, x_at, y_at, value, total, bound) = range(10, 21)
    name = struct.unpack("<2I", NAME.encode().ljust(8, b"\0"))
    instructions = [
        (17, 4),  # Capability Addresses
        (17, 6),  # Capability Kernel
        (17, 11),  # Capability Int64
        (14, 2, 2),  # MemoryModel Physical64 OpenCL
        (15, 6, entry, *name, ids),  # EntryPoint Kernel
        (3, 3, 102000),  # Source OpenCL C 1.2
        (71, ids, 11, 28),  # Decorate BuiltIn GlobalInvocationId
        (71, ids, 22),  # Decorate Constant
        (19, void),  # TypeVoid
        (21, word, 32, 0),  # TypeInt
        (21, size, 64, 0),
        (23, triple, size, 3),  # TypeVector
        (32, pointer, 5, word),  # TypePointer CrossWorkgroup
        (32, input_, 1, triple),  # TypePointer Input
        (33, signature, void, pointer, pointer, word),  # TypeFunction
        (59, input_, ids, 1),  # Variable Input
        (54, void, entry, 0, signature),  # Function
        (55, pointer, x),  # FunctionParameter
        (55, pointer, y),
        (55, word, n),
        (248, label),  # Label
        (61, triple, loaded, ids),  # Load
        (81, size, i, loaded, 0),  # CompositeExtract
        (70, pointer, x_at, x, i),  # InBoundsPtrAccessChain
        (70, pointer, y_at, y, i),
        (61, word, value, x_at),  # Load
        (128, word, total, value, n),  # IAdd
        (62, y_at, total),  # Store
        (253,),  # Return
        (56,),  # FunctionEnd
    ]
    words = [0x07230203, 0x00010000, 0, bound, 0]
    for opcode, *operands in instructions:
        words += [(len(operands) + 1) << 16 | opcode, *operands]
    return struct.pack(f"<{len(words)}I", *words)


SOURCES: dict[Literal["opencl-c", "cuda-c", "spirv"], str | bytes] = {
    "opencl-c": """__kernel void shift(__global const int *x, __global int *y, int n) {
        y[get_global_id(0)] = x[get_global_id(0)] + n;
    }""",
    "cuda-c": """extern "C" __global__ void shift(const int *x, int *y, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        y[i] = x[i] + n;
    }""",
    "spirv": _spirv(),
}
