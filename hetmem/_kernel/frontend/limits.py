"""The stated limits of the kernel language. Each is far above what real kernels need."""

SOURCE_CHARACTERS = 200_000
"""In one function."""
NESTING = 60
"""Blocks, expressions and helper calls inside one another."""
OPERATIONS = 50_000
"""Expressions and statements, with every helper call written out."""
TYPING_PASSES = 32
"""How often a kernel is read before its variables' types must have settled."""
ARGUMENTS = 64
ARGUMENT_DEPTH = 8
"""Tuples and dataclasses inside one another."""
TUPLE_ITEMS = 256
VECTOR_ITEMS = 64
"""In an array that takes arithmetic as a whole."""
PRINTED_WORDS = 1 << 15
"""The 64-bit numbers in which one launch's `print` calls are recorded."""
INTEGER_BITS = 1024
"""Of a constant, while it is being folded."""
PRIVATE_BYTES = 16 * 1024
"""For all of one work-item's `hm.private` arrays."""
LOCAL_BYTES = 2**30
"""For all `hm.local` arrays. A device's own limit is checked at launch."""
