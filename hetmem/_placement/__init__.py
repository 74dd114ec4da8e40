"""Choosing a placement. Pure functions of facts: nothing here moves a byte."""
