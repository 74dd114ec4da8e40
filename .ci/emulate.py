"""Make `emulated-python`: another platform's Python, which has this hetmem and its C file.

Usage: emulate.py wine|aarch64. Run it in a virtual environment that has hetmem, built with no
compiler. The command goes into that environment. It needs micromamba, and installs Debian packages.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = Path(sys.prefix, "emulated")
PREFIX, WHEELS = HOME / "python", HOME / "wheels"
COMMAND = Path(sys.prefix, "bin", "emulated-python")
PYTHON = "3.11"  # Later ones ask WMI about the system, in a way that crashes Wine 8.
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
NEEDED = [*PROJECT["dependencies"], "pytest", "pytest-timeout", "hypothesis"]


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def ask(expression: str) -> str:
    """What an expression gives in the emulated Python."""
    program = f"import json, sysconfig; print(json.dumps({expression}))"
    return str(json.loads(subprocess.check_output([COMMAND, "-c", program])))


def install_debian(*packages: str) -> None:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ", *packages]
    states = subprocess.run(query, capture_output=True, text=True).stdout.split()
    if states.count("installed") < len(packages):
        apt = ["sudo"] * (os.geteuid() != 0) + ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
        run(*apt, "update", "-qq")
        run(*apt, "install", "-qq", "--no-install-recommends", *packages)


def install_python(platform: str) -> None:
    if not shutil.which("micromamba"):
        sys.exit(
            "micromamba is not on the PATH. Install it: it fetches the other platform's Python."
        )
    if not (PREFIX / "conda-meta").exists():
        options = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
        run(
            "micromamba",
            "create",
            *options,
            "-p",
            PREFIX,
            "--platform",
            platform,
            f"python={PYTHON}",
        )


def write_command(path: Path, *words: object) -> None:
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n', encoding="utf-8")
    path.chmod(0o755)


def install_wheels(platforms: list[str], requirements: list[str]) -> None:
    """This machine's pip downloads them, and the emulated one puts their files in place."""
    options = ["-qq", "--only-binary=:all:", f"--python-version={PYTHON}", f"--dest={WHEELS}"]
    options += [f"--platform={platform}" for platform in platforms]
    run(sys.executable, "-m", "pip", "download", *options, "pip", *requirements)
    options = ["-qq", "--isolated", "--no-compile", "--no-index", f"--find-links={WHEELS}"]
    run(COMMAND, max(WHEELS.glob("pip-*.whl")) / "pip", "install", *options, *requirements)


def install_hetmem(site: Path, compiler: str, *options: object) -> None:
    for file in metadata.files("hetmem") or ():
        if file.parts[0] != ".." and "__pycache__" not in file.parts:
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(str(file.locate()), site / file)
    suffix = ask("sysconfig.get_config_var('EXT_SUFFIX')")
    for name in ("hetmem/_cores/_native", "plugins/hetmem_cuda/_calls"):
        source, module = ROOT / f"{name}.c", site / (name.removeprefix("plugins/") + suffix)
        run(compiler, "-O3", "-Wall", "-Werror", "-shared", "-fPIC", source, *options, "-o", module)


def wine() -> None:
    install_debian("wine", "wine64", "gcc-mingw-w64-x86-64-win32")
    install_python("win-64")
    # Wine's C library lacks functions that NumPy calls, so Python's own copy is preferred. The rest
    # are left out, since they would ask to download .NET and Gecko, or add to the user's menus.
    libraries = "WINEDLLOVERRIDES=ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe="
    wine = ["env", f"WINEPREFIX={HOME / 'wine'}", "WINEDEBUG=-all", libraries, "wine"]
    write_command(COMMAND, *wine, PREFIX / "python.exe")
    run(*wine, "winecfg", "-v", "win10")
    # pip reads markers for the machine that it runs on, so it misses these two.
    only_on_windows = ["colorama", "tzdata"]
    opencl = [*PROJECT["optional-dependencies"]["opencl"], "intel-opencl-rt"]
    install_wheels(["win_amd64"], [*NEEDED, *only_on_windows, *opencl])
    compiler, library = "x86_64-w64-mingw32-gcc", PREFIX / f"python{PYTHON.replace('.', '')}.dll"
    install_hetmem(PREFIX / "Lib/site-packages", compiler, f"-I{PREFIX}/include", library)
    # Wine's processes are elevated, and in those OpenCL's loader reads only the registry.
    runtime = ask("sysconfig.get_path('data')") + r"\Library\bin\intelocl64.dll"
    key = r"HKLM\SOFTWARE\Khronos\OpenCL\Vendors"
    run(*wine, "reg", "add", key, "/v", runtime, "/t", "REG_DWORD", "/d", "0", "/f")


def aarch64() -> None:
    install_debian("qemu-user", "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross")
    install_python("linux-aarch64")
    # Python takes this for its own path, and so its child processes are emulated too.
    inner = PREFIX / "bin" / COMMAND.name
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-0", inner, PREFIX / "bin/python"]
    for path in (COMMAND, inner):
        write_command(path, *qemu)
    install_wheels(["manylinux_2_28_aarch64", "manylinux2014_aarch64"], NEEDED)
    site, headers = (ask(f"sysconfig.get_path('{name}')") for name in ("platlib", "include"))
    install_hetmem(Path(site), "aarch64-linux-gnu-gcc", "-pthread", f"-I{headers}")


if __name__ == "__main__":
    targets = {"wine": wine, "aarch64": aarch64}
    if len(sys.argv) != 2 or sys.argv[1] not in targets:
        sys.exit(__doc__)
    HOME.mkdir(exist_ok=True)
    targets[sys.argv[1]]()
