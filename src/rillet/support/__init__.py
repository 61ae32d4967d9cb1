"""Plumbing that every layer may use: whole files, aligned memory, and work that survives an interrupt."""
