"""Scanning data sets: folders and shards in, result files out, on one machine or on Ray."""
