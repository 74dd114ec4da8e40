"""The asv benchmarks, which `hetmem gate` measures too."""
