"""The link benchmark: how fast bytes move between ranks, and whether they arrive unchanged."""
