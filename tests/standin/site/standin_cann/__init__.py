"""The half of the stand-in that runs inside the process under test. It shares no code with the product."""
