"""Sample, fold, step: the algorithm for stored rows. `search` holds its loops."""
