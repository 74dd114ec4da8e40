"""The work that the suite and the targets time. `timing.Contest` says what a scenario is."""
