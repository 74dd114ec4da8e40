"""Accelerator, Allocation, Buffer, Accessor and Queue: the lower layers, put together."""
