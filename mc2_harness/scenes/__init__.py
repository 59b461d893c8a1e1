"""What happens to one case."""
