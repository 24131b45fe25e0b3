"""Usage: python verdicts.py '[[FUNCTION, ARGUMENT...], ...]'

Runs in the judge's Python, and prints each function's answer. A model is a folder, and may be PEFT's adapter.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(folder, trains=False):
    if Path(folder, "adapter_config.json").exists():
        from peft import AutoPeftModelForCausalLM

        return AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32, is_trainable=trains)
    model, notes = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(notes.values()), notes
    return model


def labelled(tokenizer, row):
    if "text" in row:
        ids = tokenizer.encode(row["text"], add_special_tokens=False)
        ids = [tokenizer.bos_token_id, *ids, tokenizer.eos_token_id]
        return ids, ids
    # In ChatML, an answer lies between this header and the next end of a turn.
    ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)
    header, labels, is_answer = tokenizer.encode("<|im_start|>assistant\n"), [], False
    for place, each in enumerate(ids):
        is_answer = is_answer or ids[:place][-len(header) :] == header
        labels.append(each if is_answer else -100)
        is_answer = is_answer and each != tokenizer.convert_tokens_to_ids("<|im_end|>")
    return ids, labels


def mean_loss(model, folder, path, length):
    """Each document goes through the model alone, and a long one in windows of `length`."""
    tokenizer, total, targets = AutoTokenizer.from_pretrained(folder), 0, 0
    for row in map(json.loads, Path(path).read_text().splitlines()):
        ids, labels = labelled(tokenizer, row)
        for start in range(0, len(ids) - 1, length):
            inputs, wanted = (torch.tensor([each[start : start + length + 1]]) for each in (ids, labels))
            count = int((wanted[0, 1:] != -100).sum())
            total, targets = total + count * model(inputs, labels=wanted).loss, targets + count
    return total / targets, targets


@torch.no_grad()
def loss(folder, path, length=512):
    value, targets = mean_loss(load(folder), folder, path, length)
    return {"loss": float(value), "targets": targets}


def greedy(folder, prompt, most):
    """With the folder's own settings for stopping."""
    tokenizer, messages = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = load(folder).generate(**inputs, do_sample=False, max_new_tokens=most)
    ids = output[0, inputs["input_ids"].shape[1] :]
    return {"text": tokenizer.decode(ids, skip_special_tokens=True), "stopped": len(ids) < most}


def step_error(before, after, path, rate):
    """How far `after` is from one step of plain SGD on all of `path`, as a share of that step."""
    model = load(before, trains=True)
    mean_loss(model, before, path, 512)[0].backward()
    ours, errors = dict(load(after).named_parameters()), []
    for name, weights in model.named_parameters():
        if weights.requires_grad:
            step = rate * weights.grad
            errors.append(float(((weights - step - ours[name]).norm() / step.norm()).detach()))
    return max(errors)


def tensors(folder):
    return {
        name: each for path in Path(folder).glob("*.safetensors") for name, each in load_file(path).items()
    }


def differences(first, second):
    """The names of the tensors that differ in their type or in a bit."""
    first, second = tensors(first), tensors(second)
    assert first and first.keys() == second.keys()
    return [
        name
        for name, each in first.items()
        if each.dtype != second[name].dtype or not each.equal(second[name])
    ]


print(json.dumps([globals()[name](*arguments) for name, *arguments in json.loads(sys.argv[1])]))
