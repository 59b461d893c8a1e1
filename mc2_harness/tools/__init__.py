"""Jobs built on runs."""
