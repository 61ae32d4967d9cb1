"""Operators that several formats have. Unlike `ops/layers`, these read operands while importing, and refuse nodes."""
