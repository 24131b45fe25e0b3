"""The ways to build from source, which a site's own stages and ours share."""
