"""Processors and systems as data, and the contract between generated code and its caller."""
