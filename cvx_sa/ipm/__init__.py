"""The primal-dual interior-point core."""
