"""Random calls of `hetmem.ops`, each checked against NumPy."""

import warnings

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import hetmem as hm
from hetmem import ops
from tests.arrays.layouts import DTYPES, Recording, any_shape, placements, scattered, values

TIMES = [np.dtype("m8[s]"), np.dtype("M8[D]")]
LENGTHS = [0, 1, 2, 127, 128, 1023, 1024, 1025, 2048, 5000, 20_000]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def any_array(rng, shape, dtypes):
    dtype = pick(rng, dtypes)
    if dtype.kind not in "mM":
        return scattered(rng, values(rng, shape, dtype, nans=rng.random() < 0.3))
    array = values(rng, shape, "i8").view(dtype)
    array[rng.random(shape) < pick(rng, [0, 0.1])] = "NaT"
    return scattered(rng, array)


def arguments(rng, name, dtypes):
    """The arrays, and the keywords."""
    if name in ("dot", "bincount"):
        shape, numbers = (pick(rng, LENGTHS),), [t for t in dtypes if t.kind not in "mM"]
        if name == "dot":
            return [any_array(rng, shape, numbers) for _ in "ab"], {}
        dtype = pick(rng, [t for t in dtypes if t.kind in "biu"])
        x = scattered(
            rng, rng.integers(pick(rng, [2, 100, 9000, 70_000]), size=shape).astype(dtype)
        )
        weights = any_array(rng, shape, [t for t in numbers if t.kind != "c"])
        x[x < 0] = 0
        return [x, weights][: rng.integers(1, 3)], {"minlength": pick(rng, [0, 0, 150])}
    shape = list(any_shape(rng, 5))
    if shape and rng.random() < 0.4:
        shape = [min(n, 3) for n in shape[:3]]
        shape[rng.integers(len(shape))] = pick(rng, LENGTHS)
    a = any_array(rng, tuple(shape), dtypes)
    if name == "prod" and a.dtype.kind in "fc":  # which would overflow, in some orders
        a[...] = np.sign(a.real) * (1j if a.dtype.kind == "c" else 1)
    if a.ndim and rng.random() < 0.1:
        a = np.broadcast_to(a[:1], (min(len(a), 1) * 3, *a.shape[1:]))
    axis = None if rng.random() < 0.3 else int(rng.integers(-a.ndim, max(a.ndim, 1)))
    if name == "flatnonzero":
        return [a], {}
    if name == "compress":
        length = a.size if axis is None or not a.ndim else a.shape[axis]
        flags = any_array(rng, (max(length + pick(rng, [0, 0, 0, -1, 1]), 0),), dtypes)
        return [flags, a], {"axis": axis}
    if name not in ("argmin", "argmax", "cumsum") and rng.random() < 0.4:
        axis = tuple(rng.permutation(a.ndim)[: rng.integers(a.ndim + 1)].tolist())
    return [a], {"axis": axis}


def numpys(name, arrays, named):
    if name == "bincount" and len(arrays) == 2:  # NumPy forgets the weights if there are none
        return np.bincount(*arrays, **named).astype(float)
    halves = np.result_type(*arrays).char == "e" if name in ("sum", "mean", "cumsum", "dot") else 0
    if halves:  # NumPy rounds each step, on some axes
        return np.float16(getattr(np, name)(*map(np.float32, arrays), **named))
    return getattr(np, name)(*arrays, **named)


def check_random_call(rng, acc, name, dtypes=(*DTYPES, *TIMES)):
    arrays, named = arguments(rng, name, dtypes)
    # An axis that is broadcast has no rows to cut.
    offered = [p for p in placements(acc) if p != "stream" or all(arrays[-1].strides)]
    queue = Recording(acc, pick(rng, offered))
    given = [hm.Buffer(a) if rng.random() < 0.3 else a for a in arrays]
    case = f"{name} {[(a.dtype, a.shape, a.strides) for a in arrays]} {named} {queue.forced}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        try:
            expected = numpys(name, arrays, named)
        except (TypeError, ValueError, IndexError) as error:
            kinds = tuple(k for k in (TypeError, ValueError, IndexError) if isinstance(error, k))
            kinds += (TypeError,) * (arrays[0].dtype.kind == "M")  # which is checked first
            try:
                getattr(ops, name)(*given, **named, queue=queue)
            except kinds:
                return
            raise AssertionError(f"{case} did not raise {error!r}") from None
        out = scattered(rng, np.ones_like(expected)) if rng.random() < 0.3 else None
        out = hm.Buffer(out) if out is not None and rng.random() < 0.5 else out
        try:
            found = getattr(ops, name)(*given, **named, out=out, queue=queue)
        except Exception as error:
            error.add_note(case)
            raise
    if out is not None:
        assert found is out, case
    elif any(isinstance(each, hm.Buffer) for each in given):
        assert isinstance(found, hm.Buffer), case
    else:
        assert type(found) is type(expected), case
    if name == "mean" and expected.dtype.kind in "fc":
        rtol = 2 * np.finfo(expected.dtype).eps
        assert_allclose(np.array(found), expected, rtol, strict=True, err_msg=case)
    else:
        assert_array_equal(np.array(found), expected, strict=True, err_msg=case)
