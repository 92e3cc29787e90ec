"""Fitting attention gating: a detector, a diagnoser and gates for a frozen vision transformer."""
