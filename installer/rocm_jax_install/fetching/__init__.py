"""Gets files and repositories: mirrors, HTTP, the cache, archives and git."""
