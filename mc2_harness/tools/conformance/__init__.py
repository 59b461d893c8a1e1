"""The checks that every operator must pass, shipped or not."""
