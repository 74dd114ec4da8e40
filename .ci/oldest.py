"""Install the lowest version that pyproject.toml allows of each dependency, and of some extras'."""

import subprocess
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
wanted = project["dependencies"]
for extra in sys.argv[1:]:
    wanted += project["optional-dependencies"][extra]
pinned = [requirement.replace(">=", "==", 1) for requirement in wanted]
print(*pinned, sep="\n", flush=True)
subprocess.run([sys.executable, "-m", "pip", "install", "-qq", "--no-compile", *pinned], check=True)
