"""The algorithm for streams: each batch is folded once into a d × d summary."""
