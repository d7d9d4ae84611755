"""`hot predict` from a folder of part files to Parquet parts. Start reading at `job.py`."""
