"""The offline precision-2.0 report."""
