"""State in fewer bytes than float32: the codes, and the engines' use of them on arrays."""
