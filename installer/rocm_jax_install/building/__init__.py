"""What a stage is written against."""
