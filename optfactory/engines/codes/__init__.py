"""State in fewer bytes than float32: the codes, and the update around them."""
