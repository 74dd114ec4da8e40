"""A 10x5 view of fives, plus 2 on the device, read back as 7 in each of five ways."""

import numpy as np

import hetmem as hm


@hm.kernel
def add_two(i, view):
    view[i] += 2


def main(acc):
    def start():
        array = np.full((10, 5), 5, "int32")
        view = hm.Buffer(array)
        acc.queue.parallel_for(view.shape, add_two, view, placement="copy")
        return array, view

    sevens = np.full((10, 5), 5) + 2

    # 1. Index it.
    array, view = start()
    assert view[9, 4] == 7

    # 2. Ask for its data.
    array, view = start()
    with view.access("read") as data:
        np.testing.assert_array_equal(data, sevens)

    # 3. Write it back, and wait.
    array, view = start()
    view.synchronize()
    np.testing.assert_array_equal(array, sevens)

    # 4. Write it back, and wait later.
    array, view = start()
    written = view.synchronize_async()
    written.wait()
    np.testing.assert_array_equal(array, sevens)

    # 5. Let it go: by close(), or by the end of a `with` block. Dropping the last view does it
    # too, but a debugger or a traceback can keep a view alive.
    array, view = start()
    view.close()
    np.testing.assert_array_equal(array, sevens)

    print(f"{acc.id}: read 7 in five ways")


if __name__ == "__main__":
    main(hm.accelerator())
