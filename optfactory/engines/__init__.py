"""Engines run rules over arrays."""
