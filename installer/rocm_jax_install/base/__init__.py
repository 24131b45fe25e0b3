"""What every layer uses: errors, files, processes, messages and text."""
