"""Protocols and reports: what each defence really buys."""
