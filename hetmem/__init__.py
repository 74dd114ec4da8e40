"""One memory model for every accelerator."""
