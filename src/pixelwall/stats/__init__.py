"""Calibration, intervals, splits and metrics."""
