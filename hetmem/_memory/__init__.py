"""Pools, and coherence: which place holds which bytes, and who waits for whom."""
