"""The Newton system, factored densely or sparsely."""
