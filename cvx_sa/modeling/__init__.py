"""What users write in a model, beside CVXPY's own atoms."""
