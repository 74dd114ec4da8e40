from collections.abc import Callable
from typing import Any

def function(address: int, /) -> Callable[..., int]: ...
def launcher(
    address: int, stream: int, otherwise: Callable[[Any], None], /
) -> Callable[[Any], None]: ...
