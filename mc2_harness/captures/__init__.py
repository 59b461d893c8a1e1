"""Real tensors: saves them from a model or a failure, and gives them to a case in place of drawn ones."""
