"""Filtering: measures give each document signals, rules turn signals into verdicts, and edits change its text.

A measure is a module here with a function `measure(documents, ...)` that returns a table of signals.
"""
