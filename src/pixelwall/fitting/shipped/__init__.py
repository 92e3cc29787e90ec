"""Rebuilds the shipped detector: `python -m pixelwall.fitting.shipped --help`."""
