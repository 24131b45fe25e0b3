"""Usage: python loss.py MODEL TOKENIZER LENGTH FILE...

Runs in the judge's Python. Prints the mean loss and the number of targets of each file of JSON Lines.
Each document goes through the model alone, and a long one in windows of LENGTH.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaForCausalLM

model = LlamaForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer, length = AutoTokenizer.from_pretrained(sys.argv[2]), int(sys.argv[3])


def labelled(row):
    if "text" in row:
        ids = [tokenizer.bos_token_id, *tokenizer.encode(row["text"]), tokenizer.eos_token_id]
        return ids, ids
    # In ChatML, an answer lies between this header and the next end of a turn.
    ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)
    header, labels, is_answer = tokenizer.encode("<|im_start|>assistant\n"), [], False
    for place, each in enumerate(ids):
        is_answer = is_answer or ids[:place][-len(header) :] == header
        labels.append(each if is_answer else -100)
        is_answer = is_answer and each != tokenizer.eos_token_id
    return ids, labels


def measure(path):
    total = targets = 0
    for ids, labels in map(labelled, map(json.loads, Path(path).read_text().splitlines())):
        for start in range(0, len(ids) - 1, length):
            inputs, wanted = (torch.tensor([each[start : start + length + 1]]) for each in (ids, labels))
            count = int((wanted[0, 1:] != -100).sum())
            total, targets = total + count * float(model(inputs, labels=wanted).loss), targets + count
    return {"loss": total / targets, "targets": targets}


with torch.no_grad():
    print(json.dumps(list(map(measure, sys.argv[4:]))))
