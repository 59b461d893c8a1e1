"""The language that goldens are written in, its interpreters, and rounding noise."""
