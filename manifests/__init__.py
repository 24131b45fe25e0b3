"""The releases, their schema, and the record of what a generation holds."""
