"""Dialects for the training configs of axolotl and MMEngine."""
