"""Saved folders: versioned JSON and safetensors, written atomically."""
