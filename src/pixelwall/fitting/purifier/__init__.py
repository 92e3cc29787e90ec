"""Rebuilds the shipped purifier: `python -m pixelwall.fitting.purifier --help`."""
