"""The errors that optfactory raises."""


class OptFactoryError(Exception):
    """Base of every error that optfactory raises."""
