"""From a scheduled program to loops and vector instructions."""
