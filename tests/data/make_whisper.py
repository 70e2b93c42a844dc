"""Writes whisper.json: transformers' greedy transcripts of the clips in tests/support/speech.py.

This needs torch, which the tests do not. Run `python -m tests.data.make_whisper`.
"""

import json
from pathlib import Path

import torch
import transformers

from tests.support import speech

torch.set_grad_enabled(False)
model = transformers.WhisperForConditionalGeneration.from_pretrained(
    speech.NAME, dtype=torch.float32, attn_implementation="eager"
)
cases = []
for mel in torch.tensor(speech.spectrograms())[:, None]:
    (ids,) = model.generate(
        mel, language="en", task="transcribe", return_dict_in_generate=True
    ).sequences
    # From a pass of their own, since `generate` suppresses some tokens.
    every = model(mel, decoder_input_ids=ids[None, :-1]).logits[0, 3:].log_softmax(-1)
    logprobs = every.gather(1, ids[4:, None])[:, 0].double().round(decimals=6)
    cases.append({"new_ids": ids[4:].tolist(), "logprobs": logprobs.tolist()})
made = {"transformers": transformers.__version__, "torch": torch.__version__}
Path(__file__).with_name("whisper.json").write_text(
    json.dumps(made | {"prompt_ids": ids[:4].tolist(), "cases": cases}) + "\n"
)
