"""What an operator implements, and the two interpreters of its golden."""

SHIPPED_PACKAGE = "op_class"
