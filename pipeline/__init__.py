"""Settings, tasks, training, tracking, the registry and the command line. Not a public API."""
