"""Passes over the IR, in the order that `compiler.py` runs them."""
