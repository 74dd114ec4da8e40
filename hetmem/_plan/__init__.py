"""Plans: what a launch does, as formulas in its numbers. Nothing here moves data or waits."""
