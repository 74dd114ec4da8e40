"""Kernels that the user wrote in a driver's own language."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from hetmem._kernel.forms import Binder, Form
from hetmem._options import Mode, check_option

Language = Literal["opencl-c", "cuda-c", "spirv"]


class NativeForm(Form):
    def __init__(self, code: NativeCode) -> None:
        super().__init__(
            tuple(f"argument {n} of kernel `{code.name}`" for n in range(len(code.modes)))
        )
        self.code = code


@dataclass
class NativeCode(Binder):
    """What a `NativeKernel` was made from, checked."""

    name: str
    sources: Mapping[Language, str | bytes]
    modes: tuple[Mode | None, ...]

    def __post_init__(self) -> None:
        self._form = NativeForm(self)
        self.flat = len(self.modes), self._form, self._form.recipes, False

    def bind(
        self, args: Sequence[Any], named: Mapping[str, Any], own: Sequence[str]
    ) -> tuple[Form, Sequence[Any]]:
        if named:
            raise TypeError(
                f"the keyword argument `{next(iter(named))}` is unexpected: native kernel "
                f"`{self.name}` takes its arguments by position"
            )
        if len(args) != (count := len(self.modes)):
            raise TypeError(f"kernel `{self.name}` takes {count} arguments, not {len(args)}")
        return self._form, args


class NativeKernel:
    """The user's own code.

    `sources` maps "opencl-c", "cuda-c" or "spirv" to it. `modes` has an access mode for each
    array argument, and None for each scalar or `Local`.
    """

    def __init__(
        self, name: str, sources: Mapping[Language, str | bytes], modes: Sequence[Mode | None]
    ) -> None:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise ValueError(f"a kernel's name must be a C identifier, not {name!r}")
        if not isinstance(sources, Mapping) or not sources:
            raise TypeError('sources must map a language to its code: {"opencl-c": text}')
        for language, code in sources.items():
            check_option("a source's language", language, Language)
            expected = bytes if language == "spirv" else str
            if not isinstance(code, expected):
                raise TypeError(f"{language} source must be {expected.__name__}")
        if isinstance(modes, str):
            raise TypeError(f"modes has an entry for each argument, as in [{modes!r}, None]")
        for mode in modes:
            if mode is not None:
                check_option("a mode", mode, Mode)
        self.__hetmem__ = NativeCode(name, dict(sources), tuple(modes))

    def __repr__(self) -> str:
        code = self.__hetmem__
        return f"<hetmem.NativeKernel {code.name} in {', '.join(code.sources)}>"

    def __reduce__(self) -> tuple[object, ...]:
        code = self.__hetmem__
        return NativeKernel, (code.name, code.sources, code.modes)
