"""From a Python function to typed IR: source, capture, syntax, lowering, program."""
