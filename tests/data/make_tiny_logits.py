"""Writes tiny_logits.json: transformers' logits for the checkpoints in tests/support/tiny.py.

This needs torch, which the tests do not. Run `python -m tests.data.make_tiny_logits`.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support import tiny, tiny_mixed

ROWS = [0, 11, 23]


def logits_of(save, *args, rows=ROWS, **options):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            save(Path(folder), *args, **options), dtype=torch.float32, attn_implementation="eager"
        )
        chosen = model(torch.tensor([tiny.PROMPT])).logits[0, rows]
        return chosen.double().round(decimals=6).tolist()


def greedy_after(name, length):
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tiny_mixed.save(Path(folder), name), dtype=torch.float32, attn_implementation="eager"
        )
        prompt = torch.tensor([tiny.PROMPT[:length]])
        out = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=10,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
    logprobs = torch.cat(out.logits).log_softmax(-1).amax(-1).double().round(decimals=6)
    new_ids = out.sequences[0, length:].tolist()
    return {"prompt_len": length, "new_ids": new_ids, "logprobs": logprobs.tolist()}


greedy = {name: [greedy_after(name, n) for n in (24, 3, 19, 10)] for name in tiny_mixed.CONFIGS}
logits = {name: logits_of(tiny.save, name) for name in tiny.CONFIGS}
for name in tiny_mixed.CONFIGS:
    logits[name] = logits_of(tiny_mixed.save, name)
    assert logits[name] == logits_of(tiny_mixed.save, name, multimodal=True)
last = {
    variant: logits_of(tiny.save, name, rows=-1, **overrides)
    for variant, (name, overrides) in tiny.VARIANTS.items()
}
last["multimodal"] = logits_of(tiny.save_multimodal, rows=-1)
assert last["multimodal"] == logits_of(tiny.save_multimodal, "in-memory", rows=-1)
assert last["multimodal"] == logits_of(tiny.save_multimodal, rows=-1, final_logit_softcapping=1.0)
last["multimodal-untied"] = logits_of(tiny.save_multimodal, rows=-1, tied=False)
made = {"transformers": transformers.__version__, "torch": torch.__version__, "rows": ROWS}
Path(__file__).with_name("tiny_logits.json").write_text(
    json.dumps(made | {"logits": logits, "last_logits": last, "greedy": greedy}) + "\n"
)
