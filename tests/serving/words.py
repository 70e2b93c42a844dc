"""A tokenizer of 50 words, and a model whose next word is known."""

import json

import jax
import jax.numpy as jnp
from flax import nnx

BOS, EOS, CALL = 1, 2, 40
SPECIAL = {BOS: "<s>", EOS: "</s>", CALL: "<|call|>"}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    "{{ 'w8 ' if thinking }}{{ 'w7' if add_generation_prompt }}"
)


def save_tokenizer(folder):
    """Token 5 is " w5", and so on but for `SPECIAL`. It puts BOS before a text."""
    import tokenizers

    vocab = {SPECIAL.get(i, f"▁w{i}"): i for i in range(50)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="▁w0"))
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    config |= {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


class Counter(nnx.Module):
    """After each token comes the next in the vocabulary."""

    def init_caches(self, *, num_pages, page_size):
        return jnp.zeros(num_pages)

    def __call__(self, token_ids, caches, batch):
        return (token_ids + 1.0) % 50, caches

    def logits(self, hidden):
        return 100 * jax.nn.one_hot(hidden.astype(int), 50)
