"""The scorers, one method a file, and the detector that holds them."""
