"""The run record, and everything that derives from it."""
