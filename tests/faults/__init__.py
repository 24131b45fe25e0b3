"""One test for each fault in benchmarks/README.md, named for its row."""
