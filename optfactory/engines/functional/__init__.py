"""The executor for frameworks that trace the update: it returns new arrays, and changes none."""
