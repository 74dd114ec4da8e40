"""Runs scenarios in worker processes, for asv and for the gate."""
