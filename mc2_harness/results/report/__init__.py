"""One page for the morning after: what broke, and why."""
