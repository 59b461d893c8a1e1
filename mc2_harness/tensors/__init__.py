"""Number formats and seeded inputs."""
