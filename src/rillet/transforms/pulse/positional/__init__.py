"""What streams because `ops/positions` knows its indices or its values as functions of position."""
