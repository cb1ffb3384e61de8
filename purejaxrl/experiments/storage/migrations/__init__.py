"""Conversion of what earlier formats saved. docs/run-directory.md lists the differences.

`format_N` converts format N to format N + 1, and `upgrade` applies those steps in order.
"""
