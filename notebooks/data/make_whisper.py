"""Writes the clips and whisper.json: transformers' greedy transcripts of synthesised speech.

This needs torch and the `flite` program, which the notebook does not. Run
`python notebooks/data/make_whisper.py`.
"""

import json
import subprocess
import wave
from pathlib import Path

import numpy as np
import torch
import transformers

NAME = "openai/whisper-tiny"
RATE = 16000
FOLDER = Path(__file__).parent
SPEECH = {"pages.wav": "Each sequence has its own pages.", "morning.wav": "Good morning."}
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def speak(text: str, path: Path) -> np.ndarray:
    """Stores the speech in 8 bits, and returns the samples as they will be read."""
    subprocess.run(["flite", "-voice", "rms", "-t", text, "-o", path], check=True)
    with wave.open(str(path)) as clip:
        assert clip.getframerate() == RATE
        samples = np.frombuffer(clip.readframes(clip.getnframes()), np.int16)
    stored = np.round(samples / abs(samples).max() * 127 + 128).astype(np.uint8)
    with wave.open(str(path), "wb") as clip:
        clip.setparams((1, 1, RATE, 0, "NONE", ""))
        clip.writeframes(stored.tobytes())
    return stored / 128 - 1


torch.set_grad_enabled(False)
processor = transformers.WhisperProcessor.from_pretrained(NAME)
model = transformers.WhisperForConditionalGeneration.from_pretrained(
    NAME, dtype=torch.float32, attn_implementation="eager"
)
prompt, cases = processor.tokenizer.convert_tokens_to_ids(PROMPT), []
for file, text in SPEECH.items():
    audio = processor(speak(text, FOLDER / file), sampling_rate=RATE, return_tensors="pt")
    encoded = model.model.encoder(audio.input_features)
    new, logprobs = [], []
    # Not `generate`, which suppresses some tokens and so changes the log-probabilities.
    while model.config.eos_token_id not in new:
        logits = model(
            encoder_outputs=encoded, decoder_input_ids=torch.tensor([prompt + new])
        ).logits
        logprob, token = logits[0, -1].log_softmax(-1).max(-1)
        new.append(token.item())
        logprobs.append(round(logprob.item(), 6))
    cases.append({"file": file, "new_ids": new, "logprobs": logprobs})
made = {"model": NAME, "transformers": transformers.__version__, "torch": torch.__version__}
(FOLDER / "whisper.json").write_text(
    json.dumps(made | {"prompt_ids": prompt, "cases": cases}) + "\n"
)
