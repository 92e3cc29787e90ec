"""Recipes that join attacks, training and calibration."""
