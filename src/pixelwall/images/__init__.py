"""Decoding, limits and views: the only code that knows image files."""
