"""The table that tells the kernel emitter how to spell one C-family language."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How one C-family language spells what a kernel needs. The defaults are those of GCC's C.

    The source defines one function, `Source.name`, which each work-item runs. It takes a pointer
    for each "global", "constant" and "local" entry of `Source.parameters`, an `hm_texture` for each
    "texture", and last a struct by value, whose type is named `hm_values`. All of a group's local
    memory is that one "local" block, which must be aligned to 8 bytes. Every name that hetmem makes
    up starts with `hm_` or holds a digit.

    The language must have C99's expressions, statements, structs, unions, macros and math
    functions; pointers that can be cast and offset; and little-endian integers of 8, 16, 32 and
    64 bits. WGSL has no such pointers and no 8- or 64-bit integers, so it cannot be a dialect.

    Attributes:
        language: What `Source.language` will say.
        global_id: `group_id * group size + local_id` for each axis, fastest first. It is below
            2**31.
        group_id: The work-group's place in the launch, for each axis.
        local_id: The work-item's place in its group, for each axis.
        barrier: An expression that waits for the work-group, and orders local and global memory. A
            kernel has barriers if `Source.text` holds this more often than `prelude` does.
        prelude: The start of every source. It may define macros that replace hetmem's portable code
            with the device's instructions:
            - `hm_atomic_OP_SPACE_DTYPE(pointer, value)` gives the old value. OP is add, min, max,
              and, or, xor or exchange; SPACE is global or local; DTYPE is int32, uint32, int64,
              uint64, float32 or float64. Min and max of floats keep NaN. Each one that is not
              defined is a loop of `compare_exchange`.
            - `hm_sub_group_size` and `hm_sub_group_shuffle(bits, lane, lanes)` offer sub-groups.
              The size is a power of two, and may be worked out as the kernel runs: each run of so
              many work-items of a group, counted with the fastest axis first, is a sub-group. The
              last may be short. Give 1 for a group that the device divides in any other way. All
              `lanes` items of a sub-group call the shuffle together, and each gets the unsigned 32
              `bits` of the `lane` that it names. Without them, group functions use local memory.
            - `hm_texture` is a parameter's type, if `Device.texture_limit` offers textures.
              `hm_texture_sample(texture, row, column, out)` is a statement that stores the bilinear
              blend of each channel in `float out[4]`, with integers scaled to [0, 1]. The point is
              within the image, and whole coordinates are the centres of pixels.
            - `hm_float16_to_float32(bits)` and `hm_float32_to_float16(value)` convert.
            - `hm_normal_radius_float32(u)` is `sqrt(-2 * log(u))` within 2e-6, for 2**-32 to 1.
            - `hm_multiply_wide(a, b)` is the uint64 product of two uint32s.
            - `hm_unlikely(condition)` tells the compiler that a check rarely fails.
        kernel: What stands before the entry point's name.
        fixed_group: What follows `kernel` if the group is known. `{x}`, `{y}`, `{z}` and `{size}`
            are filled.
        function: What stands before a helper function's return type.
        int64: The signed 64-bit integer type. `unsigned` is put before it for the other.
        restrict: The qualifier of a pointer that aliases no other. It may be empty.
        float_suffix: What turns `sin` into the function for float32.
        compare_exchange: Atomic functions of (pointer, expected, new) that give the old value: for
            unsigned integers of 32 bits, and of 64.
        fast_functions: For kernels with `fast_math`: NumPy's name of a function, and an approximate
            one for float32. The name "fma" goes with the fused multiply-add for float64, which
            takes `float_suffix`.
        global_space: The qualifier of a pointer to global memory.
        constant_space: The qualifier of a pointer to constant memory.
        local_space: The qualifier of a pointer to local memory.
        local_block: If local memory is not passed as a pointer: a declaration of it as the array
            `{name}`. The function then has no parameter for the "local" entry.
        constant_block: If constant memory is not read through its pointer: a declaration of the
            array `{name}`, of `{size}` bytes. For entry k of `Source.parameters` the name is
            `hm_constant_k`, and the plugin fills the array from the start of that argument before
            each launch.
    """

    language: str
    global_id: tuple[str, str, str]
    group_id: tuple[str, str, str]
    local_id: tuple[str, str, str]
    barrier: str
    prelude: str = "#include <math.h>"
    kernel: str = "void"
    fixed_group: str = ""
    function: str = "static inline"
    int64: str = "long long"
    restrict: str = "__restrict__"
    float_suffix: str = "f"
    compare_exchange: tuple[str, str] = ("__sync_val_compare_and_swap",) * 2
    fast_functions: tuple[tuple[str, str], ...] = ()
    global_space: str = ""
    constant_space: str = ""
    local_space: str = ""
    local_block: str | None = None
    constant_block: str | None = None


def _atomics(operation: str, dtypes: str, function: str) -> str:
    return "".join(
        f"#define hm_atomic_{operation}_{space}_{dtype} {function}\n"
        for space in ("global", "local")
        for dtype in dtypes.split()
    )


_BITWISE = ("and", "or", "xor")
_APPROXIMATE = ("exp", "log", "log2", "log10", "sin", "cos", "tan")

# OpenCL 1.2 has no atomic addition of floats, and a loop of exchanges crawls on a large GPU.
# The sampler must be declared: NVIDIA's compiler ignores flags that are passed in its place.
_OPENCL_PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef cl_khr_int64_base_atomics
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#endif
#ifdef __clang__
#define hm_unlikely(x) __builtin_expect(x, 0)
#endif
#ifdef __NV_CL_C_VERSION
static inline float hm_nvidia_add(__global float *p, float v) {
    float old;
    asm volatile("atom.global.add.f32 %0, [%1], %2;" : "=f"(old) : "l"(p), "f"(v) : "memory");
    return old;
}
#define hm_atomic_add_global_float32 hm_nvidia_add
#endif
#if defined(hm_intel_sub_groups) && defined(cl_intel_subgroups)
#define hm_sub_group_size (get_local_size(1) * get_local_size(2) == 1 \\
    && popcount(get_max_sub_group_size()) == 1 ? get_max_sub_group_size() : 1u)
#define hm_sub_group_shuffle(bits, lane, lanes) intel_sub_group_shuffle(bits, lane)
#endif
#ifdef __IMAGE_SUPPORT__
__constant sampler_t hm_sampler =
    CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_LINEAR;
#endif
#define hm_texture __read_only image2d_t
#define hm_texture_sample(texture, row, column, out) \\
    vstore4(read_imagef(texture, hm_sampler, (float2)(column, row) + 0.5f), 0, out)
"""

_FLOAT_ADDS = [(bits, space) for bits in (32, 64) for space in ("global", "local")]
_ATOMIC_TYPES = {32: "atomic_float", 64: "atomic_double"}
_ADD_CAPABILITY = {"global": 1 << 1, "local": 1 << 17}


def _float_add(bits: int, space: str) -> str:
    """The addition of `cl_ext_float_atomics`. `opencl_options` turns it on, by naming its type.

    The extension's own macros do not serve: some compilers define them always, and some never.
    """
    name, atomic = f"hm_atomic_add_{space}_float{bits}", f"hm_native_{space}_{bits}"
    scope = "device" if space == "global" else "work_group"
    return (
        f"#if defined({atomic}) && !defined({name}) \\\n"
        "    && (__OPENCL_C_VERSION__ == 200 || defined(__opencl_c_atomic_scope_device))\n"
        f"#define {name}(p, v) atomic_fetch_add_explicit( \\\n"
        f"    (volatile __{space} {atomic} *)(p), (v), \\\n"
        f"    memory_order_relaxed, memory_scope_{scope})\n"
        "#endif\n"
    )


def opencl_options(
    text: str,
    *,
    rounds: bool,
    float_atomics: tuple[int, int] = (0, 0),
    version: str = "2.0",
    sub_groups: bool = False,
) -> str:
    """The build options for a source that hetmem wrote in `OPENCL_C`.

    `rounds` says that the device can round float32 division and square root correctly.
    `float_atomics` are its capabilities for float32 and float64, in the bits of
    `cl_ext_float_atomics`. A kernel that uses one is built as this `version` of OpenCL C.
    `sub_groups` says that it has `cl_intel_subgroups`, whose macro some compilers define always.
    """
    body = text.rpartition(OPENCL_C.prelude)[2]
    options = [
        f"-Dhm_native_{space}_{bits}={_ATOMIC_TYPES[bits]}"
        for bits, space in _FLOAT_ADDS
        if float_atomics[bits // 64] & _ADD_CAPABILITY[space]
        and f"hm_atomic_add_{space}_float{bits}(" in body
    ]
    if options:
        options += [f"-cl-std=CL{version}", "-cl-uniform-work-group-size"]
    if sub_groups and "hm_sub_group_shuffle(" in body:
        options.append("-Dhm_intel_sub_groups")
    return " ".join(options + ["-cl-fp32-correctly-rounded-divide-sqrt"] * rounds)


OPENCL_C = Dialect(
    language="opencl-c",
    global_id=("get_global_id(0)", "get_global_id(1)", "get_global_id(2)"),
    group_id=("get_group_id(0)", "get_group_id(1)", "get_group_id(2)"),
    local_id=("get_local_id(0)", "get_local_id(1)", "get_local_id(2)"),
    barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
    prelude=_OPENCL_PRELUDE
    + "".join(_float_add(*each) for each in _FLOAT_ADDS)
    + _atomics("add", "int32 uint32", "atomic_add")
    + _atomics("min", "int32 uint32", "atomic_min")
    + _atomics("max", "int32 uint32", "atomic_max")
    + "".join(_atomics(name, "int32 uint32", f"atomic_{name}") for name in _BITWISE)
    + _atomics("exchange", "int32 uint32 float32", "atomic_xchg")
    + _atomics("exchange", "int64 uint64", "atom_xchg")
    + _atomics("add", "int64 uint64", "atom_add"),
    kernel="__kernel void",
    fixed_group="__attribute__((reqd_work_group_size({x}, {y}, {z})))",
    int64="long",
    restrict="restrict",
    float_suffix="",
    compare_exchange=("atomic_cmpxchg", "atom_cmpxchg"),
    fast_functions=(
        *((name, f"native_{name}") for name in (*_APPROXIMATE, "exp2", "sqrt", "divide")),
        ("fma", "fma"),
    ),
    global_space="__global",
    constant_space="__constant",
    local_space="__local",
)

_CUDA_PRELUDE = """\
static __device__ inline float hm_widen(unsigned short h) {
    float f;
    asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h));
    return f;
}
static __device__ inline unsigned short hm_shorten(float f) {
    unsigned short h;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f));
    return h;
}
static __device__ inline float hm_radius(float u) {
    /* Near 1 the hardware's logarithm has no relative accuracy, so a series takes over. */
    float d = 1 - u, r;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(u));
    r = d < 0.015625f ? d * fmaf(d, fmaf(d, 0.66666667f, 1), 2) : r * -1.38629436f;
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(r));
    return r;
}
static __device__ inline unsigned long long hm_product(unsigned a, unsigned b) {
    unsigned long long p;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(p) : "r"(a), "r"(b));
    return p;
}
#define hm_normal_radius_float32 hm_radius
#define hm_multiply_wide hm_product
#define hm_float16_to_float32 hm_widen
#define hm_float32_to_float16 hm_shorten
#define hm_signed(f, p, v) (long long)f((unsigned long long *)(p), (unsigned long long)(v))
#define hm_sub_group_size 32u
#define hm_sub_group_shuffle(bits, lane, lanes) __shfl_sync(~0u >> (32 - (lanes)), bits, lane)
#define hm_texture unsigned long long
#define hm_texture_sample(texture, row, column, out) \\
    asm("tex.2d.v4.f32.f32 {%0, %1, %2, %3}, [%4, {%5, %6}];" \\
        : "=f"(out[0]), "=f"(out[1]), "=f"(out[2]), "=f"(out[3]) \\
        : "l"(texture), "f"((column) + 0.5f), "f"((row) + 0.5f))
"""

_CUDA_ATOMICS = {name: f"atomic{name.title()[:4]}" for name in ("add", "exchange", *_BITWISE)}

CUDA_C = Dialect(
    language="cuda-c",
    global_id=(
        "(blockIdx.x * blockDim.x + threadIdx.x)",
        "(blockIdx.y * blockDim.y + threadIdx.y)",
        "(blockIdx.z * blockDim.z + threadIdx.z)",
    ),
    group_id=("blockIdx.x", "blockIdx.y", "blockIdx.z"),
    local_id=("threadIdx.x", "threadIdx.y", "threadIdx.z"),
    barrier="__syncthreads()",
    prelude=_CUDA_PRELUDE
    + _atomics("add", "float32", "atomicAdd")
    + f"#if __CUDA_ARCH__ >= 600\n{_atomics('add', 'float64', 'atomicAdd')}#endif\n"
    + _atomics("exchange", "float32", "atomicExch")
    + "".join(
        _atomics(name, "int32 uint32 uint64", function)
        + _atomics(name, "int64(p,v)", f"hm_signed({function}, p, v)")
        for name, function in _CUDA_ATOMICS.items()
    )
    + _atomics("min", "int32 uint32 int64 uint64", "atomicMin")
    + _atomics("max", "int32 uint32 int64 uint64", "atomicMax"),
    kernel='extern "C" __global__ void',
    fixed_group="__launch_bounds__({size})",
    function="static __device__ inline",
    compare_exchange=("atomicCAS", "atomicCAS"),
    fast_functions=(
        *((name, f"__{name}f") for name in _APPROXIMATE),
        ("divide", "__fdividef"),
        ("fma", "fma"),
    ),
    local_block="extern __shared__ __align__(16) unsigned char {name}[];",
    constant_block='extern "C" {{ __constant__ __align__(16) unsigned char {name}[{size}]; }}',
)
