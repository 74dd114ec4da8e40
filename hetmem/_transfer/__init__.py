"""Moving bytes fast: the parallel host copy, staging, and strided packing."""
