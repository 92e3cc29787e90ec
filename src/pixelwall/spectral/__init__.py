"""Random matrix theory over a samples x features matrix: the maths of EigenShield (Darabi et al.)."""
