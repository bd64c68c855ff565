"""Records from CSV, JSON, Excel and Parquet files."""
