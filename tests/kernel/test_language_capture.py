"""Kernels are found wherever they are defined, fix their globals once, and travel by source."""

import copy
import gc
import importlib.util
import linecache
import math as renamed
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hetmem._errors import KernelError, KernelWarning
from hetmem._kernel import language as hm
from hetmem._kernel.language import group_id as which_group
from tests.kernel.interpreting import define, run, specialise

ROOT = Path(__file__).parents[2]
SCRIPT = """\
import pickle, sys
import numpy as np
from hetmem._kernel import language as hm
GAIN = np.float32(3)
@hm.function
def boost(v, plus=1):
    return GAIN * v + plus

@hm.kernel
def amplify(i, x):
    x[i] = boost(x[i])

print("PICKLE", pickle.dumps(amplify).hex())

"""


def applied(kernel):
    x = np.arange(3.0)
    run(3, kernel, x, group=1)
    return x.tolist()


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60, **options)


def printed_kernel(output):
    return pickle.loads(bytes.fromhex(output.rpartition("PICKLE ")[2].split()[0]))


def test_a_kernel_from_python_dash_c_runs_in_another_process():
    assert applied(printed_kernel(python("-c", SCRIPT).stdout)) == [1, 4, 7]


def test_a_kernel_from_redirected_input(tmp_path):
    (tmp_path / "script").write_text(SCRIPT)
    with open(tmp_path / "script") as script:
        assert applied(printed_kernel(python("-", stdin=script).stdout)) == [1, 4, 7]


def test_a_piped_script_is_told_what_to_do():
    assert "Run it from a file or a notebook" in python("-", input=SCRIPT).stderr


def test_a_kernel_from_the_interactive_prompt(tmp_path):
    pytest.importorskip("readline")
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    env = {**os.environ, "HOME": str(tmp_path), "PYTHON_BASIC_REPL": "1", "TERM": "dumb"}
    os.write(ours, (SCRIPT + "exit()\n").encode())
    child = subprocess.Popen(
        [sys.executable], cwd=ROOT, env=env, stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    output = b""
    with open(ours, "rb", buffering=0) as terminal, child:
        while b"exit()" not in output.partition(b"PICKLE 80")[2] and b"Error" not in output:
            output += terminal.read(65536)
        child.kill()
    assert applied(printed_kernel(output.decode())) == [1, 4, 7]


def test_a_kernel_from_ipython(tmp_path):
    pytest.importorskip("IPython")
    driver = "import sys, IPython; IPython.InteractiveShell.instance().run_cell(sys.stdin.read())"
    result = python("-c", driver, input=SCRIPT, env={**os.environ, "IPYTHONDIR": str(tmp_path)})
    assert applied(printed_kernel(result.stdout)) == [1, 4, 7]


def test_exec_finds_the_very_text_that_ran():
    texts = "@hm.kernel\ndef k(i, x):\n    if i:\n        x[i] += 1\n{}x[i] -= 2\n"
    near_miss, text = texts.format(" " * 8), texts.format(" " * 4)
    namespace = {"hm": hm}
    exec(near_miss, namespace)
    assert applied(namespace["k"]) == [0, 0, 1]
    exec(text, namespace)
    assert applied(namespace["k"]) == [-2, 0, 1]


def test_a_file_that_changes_after_import_is_never_trusted(tmp_path):
    path = tmp_path / "edited.py"
    text = "@hm.kernel\ndef early(i, x):\n    x[i] += 1\ndef late(i, x):\n    x[i] += 1\n"
    path.write_text(text)
    spec = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(spec)
    module.hm = hm
    spec.loader.exec_module(module)
    path.write_text(text.replace("+= 1", "*= 10"))
    linecache.checkcache(str(path))
    assert applied(module.early) == [1, 2, 3]
    with pytest.raises(KernelError, match="has changed since"):
        hm.kernel(module.late)


def test_closures_renamed_imports_and_annotations():
    def make(offset, dtype):
        @hm.kernel
        def shifted(i: int, x: "np.ndarray[float]") -> None:
            """A docstring
that ignores the indentation."""  # fmt: skip
            v: list[int] = dtype(renamed.sqrt(4) * offset[1])
            x[i] = v + which_group()

        return shifted

    assert applied(make((0, 1.25), np.int8)) == [2, 3, 4]
    assert applied(make((0, 1.25), float)) == [2.5, 3.5, 4.5]


def test_globals_are_fixed_by_the_first_compilation_that_succeeds():
    kernel = define("def k(i, x):\n    x[i] = LATE")
    with pytest.raises(KernelError, match="`LATE` is not defined"):
        applied(kernel)
    kernel.__wrapped__.__globals__["LATE"] = 5
    assert applied(kernel) == [5, 5, 5]
    kernel.__wrapped__.__globals__["LATE"] = 6
    x = np.zeros(1, "i1")
    with pytest.warns(KernelWarning, match="`LATE` has changed"):
        run(1, kernel, x)
    assert x[0] == 5
    assert applied(pickle.loads(pickle.dumps(kernel))) == [5, 5, 5]


def test_a_helper_is_still_a_python_function():
    @hm.function
    def double(v):
        return 2 * v

    assert double(4) == 8


def test_threads_get_one_specialisation_which_dies_with_its_kernel():
    kernel, x = define("def k(i, x):\n    x[i] = 1"), np.ones(1)
    with ThreadPoolExecutor(8) as pool:
        programs = set(pool.map(lambda _, k=kernel: specialise(k, 1, x), range(32)))
    assert len(programs) == 1
    reference = weakref.ref(programs.pop())
    del kernel
    gc.collect()
    assert reference() is None


def test_the_first_pickle_format_still_loads():
    sample = (Path(__file__).parent / "samples" / "kernel-1.pickle").read_bytes()
    kernel = pickle.loads(sample)
    assert applied(kernel) == [1, 4, 7]
    assert repr(kernel) == "<hetmem kernel amplify(i, x) at <string>:9>"


def test_a_newer_pickle_format_is_refused():
    restore, (version, state) = define("def k(i): pass").__reduce__()
    with pytest.raises(KernelError, match="pickled in format 2"):
        restore(version + 1, state)


def test_unpickling_again_reuses_what_was_compiled():
    kernels = [define("def k(i, x):\n    x[i] = 1 / A", A=a) for a in (0.0, -0.0)]
    assert copy.deepcopy(kernels[0]) is pickle.loads(pickle.dumps(kernels[0]))
    assert [applied(copy.copy(kernel))[0] for kernel in kernels] == [np.inf, -np.inf]


def test_the_token_follows_the_meaning_and_not_the_place():
    def token(body, value):
        text = f"@hm.function\ndef f(v):\n    return {body}\ndef k(i, x):\n    x[i] = f(i)"
        return define(text, A=value).__dask_tokenize__()

    assert token("v + A", 1) == token("v + A", 1)
    variants = [("v + A", 1), ("v - A", 1), ("v + A", 1.0), ("v + A", np.int64(1))]
    assert len({token(*variant) for variant in variants}) == 4
