"""From views to verdict to action, standalone and in-process."""
