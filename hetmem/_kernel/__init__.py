"""The kernel compiler: Python source, typed IR, analysis, C and the interpreter."""
