"""Large tables: folders of parts, and files that are cut into pieces for tasks to read."""
