"""Vector types, memory access and the algorithms that are built directly on them."""
