"""Engines run rules over lists of arrays."""
