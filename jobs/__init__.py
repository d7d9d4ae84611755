"""The shipped jobs, one YAML file each."""
