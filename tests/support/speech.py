"""Clips of synthesised speech, made from the notebooks' two, and a checkpoint to load."""

import json
import wave

import numpy as np

from tests import ROOT
from tests.support import tiny

NAME, RATE = "openai/whisper-tiny", 16000


def _read(name):
    with wave.open(str(ROOT / "notebooks/data" / name)) as clip:
        return np.frombuffer(clip.readframes(clip.getnframes()), np.uint8) / 128 - 1


def spectrograms():
    """`[4, 80, 3000]`: each sentence alone, and both in either order."""
    from transformers import WhisperFeatureExtractor

    pages, morning, pause = _read("pages.wav"), _read("morning.wav"), np.zeros(RATE // 2)
    clips = [pages, morning, np.r_[morning, pause, pages], np.r_[pages, pause, morning]]
    return WhisperFeatureExtractor()(clips, sampling_rate=RATE, return_tensors="np").input_features


def save_smallest(folder):
    """A Whisper checkpoint of ones, with a layer in each half."""
    config = {"model_type": "whisper", "vocab_size": 8, "num_mel_bins": 8, "d_model": 8}
    config |= {"max_source_positions": 8, "max_target_positions": 8}
    config |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    biased = {"encoder.conv1": (8, 8, 3), "encoder.conv2": (8, 8, 3)}
    plain = {"decoder.embed_tokens": (8, 8)}
    for half, attentions in ("encoder", ["self"]), ("decoder", ["self", "encoder"]):
        config |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 8}
        layer, plain[f"{half}.embed_positions"] = f"{half}.layers.0", (8, 8)
        biased |= {f"{half}.layer_norm": (8,), f"{layer}.final_layer_norm": (8,)}
        biased |= {f"{layer}.fc1": (8, 8), f"{layer}.fc2": (8, 8)}
        for name in (f"{layer}.{kind}_attn" for kind in attentions):
            biased |= {f"{name}.{x}_proj": (8, 8) for x in ("q", "v", "out")}
            biased[f"{name}_layer_norm"], plain[f"{name}.k_proj"] = (8,), (8, 8)
    shapes = {f"model.{name}.weight": shape for name, shape in (plain | biased).items()}
    shapes |= {f"model.{name}.bias": (8,) for name in biased}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return tiny.write(folder, {name: np.ones(x, np.float32) for name, x in shapes.items()})
