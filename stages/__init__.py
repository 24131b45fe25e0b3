"""One module for each stage, named in manifests/stage_names.py. They load slow libraries late."""
