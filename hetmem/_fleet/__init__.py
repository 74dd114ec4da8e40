"""A queue over several accelerators: choosing one for each launch or graph, or splitting it."""
