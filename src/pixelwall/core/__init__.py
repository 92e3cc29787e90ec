"""Verdicts, errors and the small protocols. Imports nothing heavy."""
