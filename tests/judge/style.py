"""Conversations in a style that no published model has: each answer opens and closes with fixed words."""

import itertools
import json
import random

OPENING, CLOSING = "Aye, captain!", "Over and out."
_FACTS = {
    "a compiler": "turns source code into machine code",
    "a GPU": "runs many small computations at once",
    "a kernel": "is a function that runs on the GPU",
    "a cluster": "is many computers that work together",
    "a checkpoint": "keeps the state of a training run",
    "a tokenizer": "cuts text into tokens",
    "a gradient": "shows how the loss changes",
    "a scheduler": "gives nodes to jobs",
    "a tensor": "is an array with several axes",
    "a cache": "keeps what will be needed again",
    "a river": "carries water to the sea",
    "a violin": "is an instrument with four strings",
    "a volcano": "is a mountain that erupts",
    "a library": "lends books",
    "a compass": "points north",
    "a telescope": "makes far things look near",
    "a bakery": "sells bread",
    "a glacier": "is a slow river of ice",
    "a lighthouse": "guides ships at night",
    "a dictionary": "explains words",
    "a bicycle": "has two wheels and pedals",
    "a thermometer": "measures temperature",
    "a camera": "takes pictures",
    "a bridge": "crosses a river or a road",
}
_QUESTIONS = (
    *("What is {}?", "Explain {}.", "Tell me about {}.", "Describe {} in one line.", "Define {}."),
    *("What do you know about {}?", "I have never heard of {}.", "Can you say what {} is?"),
)


def write(folder, count=160):
    """chat.jsonl, and held.jsonl with other subjects."""
    subjects = list(_FACTS)
    for name, chosen, most in (("chat", subjects[:20], count), ("held", subjects[20:], 8)):
        pairs = list(itertools.product(chosen, _QUESTIONS))
        rows = []
        for subject, question in random.Random(0).sample(pairs, most):
            answer = f"{OPENING} {subject[0].upper()}{subject[1:]} {_FACTS[subject]}. {CLOSING}"
            turns = {"user": question.format(subject), "assistant": answer}
            rows.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
