"""Recipes: everything about optimization, as data. Nothing here imports a framework."""
