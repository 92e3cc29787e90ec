"""The rows of `python -m benchmarks`: one function a feature."""
