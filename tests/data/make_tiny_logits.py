"""Writes tiny_logits.json: transformers' logits for the checkpoints in tests/tiny.py.

This needs torch, which the tests do not. Run `python -m tests.data.make_tiny_logits`.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests import tiny

ROWS = [0, 11, 23]

logits = {}
for name in tiny.CONFIGS:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tiny.save(Path(folder), name), dtype=torch.float32, attn_implementation="eager"
        )
        rows = model(torch.tensor([tiny.PROMPT])).logits[0, ROWS]
        logits[name] = rows.double().round(decimals=6).tolist()
made = {"transformers": transformers.__version__, "torch": torch.__version__, "rows": ROWS}
Path(__file__).with_name("tiny_logits.json").write_text(
    json.dumps(made | {"logits": logits}) + "\n"
)
