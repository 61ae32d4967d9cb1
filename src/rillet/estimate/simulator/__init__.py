"""Timetables: planning them for a platform, and simulating them."""
