"""The link benchmark: how fast, and how faithfully, bytes travel between ranks."""
