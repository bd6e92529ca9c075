"""Whichever module is imported first, as by a pickle, the tracked class must exist before a label is set."""

from . import subclass  # noqa: F401
