"""The regression gate: two builds of a repository, measured side by side."""
