"""A whole recipe as one pure function, for frameworks that trace or compile the update."""
