"""The classes that users see: their checks and messages, and little else."""
