def address(array: object, /) -> int: ...
def copy(
    target: int,
    source: int,
    run: int,
    axes: tuple[tuple[int, int, int], ...],
    threads: int,
    bypass_cache: bool,
    spin_microseconds: int,
    /,
) -> None: ...
