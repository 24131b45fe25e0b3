"""One test for each fault in docs/reliability.md, named for its row."""
