"""The operators under test: one folder for each family."""
