"""The only code that knows transformers and timm."""
