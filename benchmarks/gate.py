"""`python -m benchmarks.gate` is `hetmem gate`."""

import sys

if __name__ == "__main__":
    from hetmem._cli import main

    sys.exit(main(["gate", *sys.argv[1:]]))
