"""Attacks for testing one's own models. An attack proposes; the harness judges."""
