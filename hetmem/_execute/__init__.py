"""Running work: the one path from a call to the driver's commands."""
