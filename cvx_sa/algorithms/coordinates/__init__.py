"""The learner for wide, sparse streams."""
