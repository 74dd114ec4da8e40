"""Stored pickles name modules under this one. Importing it points those names at today's."""

import sys
from importlib import import_module

from hetmem._execute import tracing

_API = "accelerator accessor allocation arguments buffer discovery event pinned queue"

for _name in _API.split():
    sys.modules[f"{__name__}.{_name}"] = import_module(f"hetmem._api.{_name}")
sys.modules[f"{__name__}.tracing"] = tracing
