"""From a RunConfig to a record: plan, sweep, resume. It knows no scene by name."""
