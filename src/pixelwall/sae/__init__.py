"""Top-k sparse autoencoders and feature selection."""
