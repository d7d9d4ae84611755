"""What runs on a worker. Needs torch, pyarrow and DeepSpeed, and knows no task by name."""
