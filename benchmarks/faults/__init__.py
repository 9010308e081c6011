"""Planted faults and healthy runs, to measure how often `diagnose` is right.

docs/findings.md gives the method and the rates.
"""
