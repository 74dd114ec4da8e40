"""The work that is timed.

Each module has `prepare(stack, acc, **cell)`. It sets one cell up, leaves what must be undone on
the `ExitStack`, and returns a function from a rival's name to its `Rival`.
"""
