"""What a copy of the user's data holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any


@dataclass(frozen=True)
class Corpus:
    documents: int
    tokens: int
    # The tokens that are predicted: not a document's first, nor a conversation's prompts.
    targets: int
    # The sequences that the documents are packed into, which are the same for any batch and any nodes.
    rows: int
    # The most documents in one of them, and how much of them is no padding.
    segments: int
    filled: float
    # The number of documents, by the reason.
    left_out: Mapping[str, int] = field(default_factory=dict)
    # Of each data set from the Hub.
    commits: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, contents: Mapping[str, Any]) -> "Corpus | None":
        """None if nothing was counted, or if it is one of the first release's copies, which hold text."""
        if "rows" not in contents:
            return None
        return cls(**{each.name: contents[each.name] for each in fields(cls)})

    def steps(self, global_batch: int, epochs: float = 1) -> int:
        return math.ceil(Fraction(str(epochs)) * math.ceil(self.rows / global_batch))

    def describe(self) -> str:
        text = f"{self.documents:,} document{'' if self.documents == 1 else 's'}, {self.tokens:,} tokens"
        if self.targets < self.tokens - self.documents:
            text += f", of which {self.targets:,} are targets"
        reasons = [f"{count:,} {reason}" for reason, count in self.left_out.items()]
        text += f"; left out: {', '.join(reasons)}" if reasons else "; none left out"
        return "; ".join([text, *(f"commit {commit[:12]}" for commit in self.commits.values())])
