"""Usage: python fetch_tokenizer.py REPOSITORY FOLDER

Runs in the environment. Fetches a Hugging Face model's tokenizer, and none of its weights.
"""

import glob
import importlib
import sys
from pathlib import Path

FILES = ["*token*", "config.json", "vocab.*", "merges.txt", "*.model"]
VOCABULARIES = ["tokenizer.json", "vocab.*", "*.model", "*.tiktoken"]


def present(folder: Path) -> bool:
    return folder.is_file() or any(next(folder.glob(pattern), None) for pattern in VOCABULARIES)


def main(repository: str, folder: Path) -> None:
    if present(folder):
        return
    # The folder may hold a model's config.json, which is not ours to replace.
    existing = [glob.escape(str(path.relative_to(folder))) for path in folder.rglob("*")]
    try:
        importlib.import_module("huggingface_hub").snapshot_download(
            repository, local_dir=folder, allow_patterns=FILES, ignore_patterns=existing
        )
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())}")
    if not present(folder):
        sys.exit(f"{repository} gave no tokenizer")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
