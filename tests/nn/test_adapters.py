"""Layers whose projections a user has wrapped, replaced or intercepted.

Each is compared with a plain layer that has the adapter's product added to its kernel.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import jax_paged_attn as jpa
from jax_paged_attn.serving.execution.weights import Weights
from tests.support import oracle

X = np.random.default_rng(0).normal(size=(6, 16)).astype(np.float32)
BATCH, SIZES = jpa.Batch.create([6], [6], [[1, 0]], page_size=4), {"num_pages": 2, "page_size": 4}
IDS = np.arange(6, dtype=np.int32)
NORMAL = jax.nn.initializers.normal(0.3)
FIELDS = {"num_heads": 4, "num_kv_heads": 2, "use_bias": True, "implementation": "reference"}


def close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-4 + oracle.SLACK.out)


def attention(**fields):
    return jpa.nn.PagedAttention(16, **FIELDS | fields, rngs=nnx.Rngs(0))


def latent(**fields):
    sizes = dict.fromkeys(["latent_dim", "nope_dim", "v_head_dim", "q_latent_dim", "index_dim"], 8)
    sizes |= {"num_heads": 4, "rope_dim": 4, "index_heads": 2, "implementation": "reference"}
    return jpa.nn.LatentAttention(16, **sizes | fields, rngs=nnx.Rngs(0))


@nnx.jit
def served(layer, cache=None):
    return layer(X, cache or layer.init_cache(**SIZES), BATCH)[0]


@nnx.jit
def in_halves(layer):
    return layer.attend(X, layer.write(X, layer.init_cache(**SIZES), BATCH), BATCH)


def lora(linear):
    """This and the next few give an adapted `linear`, and what that adds to its kernel."""
    sizes = linear.in_features, 2, linear.out_features
    adapted = nnx.LoRA(*sizes, base_module=linear, b_initializer=NORMAL, rngs=nnx.Rngs(1))
    return adapted, adapted.lora_a[...] @ adapted.lora_b[...]


def lora_linear(linear):
    sizes = linear.in_features, linear.out_features
    adapted = nnx.LoRALinear(*sizes, lora_rank=2, b_initializer=NORMAL, rngs=nnx.Rngs(1))
    adapted.kernel = linear.kernel
    return adapted, adapted.lora.lora_a[...] @ adapted.lora.lora_b[...]


def own_matmul(linear):
    linear.dot_general = lambda *args, **options: 2 * lax.dot_general(*args, **options)
    return linear, linear.kernel[...]


def own_promotion(linear):
    linear.promote_dtype = lambda operands, dtype: (2 * operands[0], *operands[1:])
    return linear, linear.kernel[...]


def intercepted(linear):
    """As qwix does it: a parameter on the module itself, which `patched_linear` looks for."""
    linear.delta = nnx.LoRAParam(NORMAL(jax.random.key(1), linear.kernel.shape))
    return linear, linear.delta[...]


@pytest.fixture
def patched_linear(monkeypatch):
    """Like qwix, it adapts only a matmul whose operand is its own module's parameter."""
    stock = nnx.Linear.__call__

    def call(self, x, **options):
        y = stock(self, x, **options)
        is_found = hasattr(self, "delta") and self.dot_general is lax.dot_general
        return y + x @ self.delta[...] if is_found else y

    monkeypatch.setattr(nnx.Linear, "__call__", call)


def adapt(adapter, layer, merged, *names):
    """Adapts the named projections of `layer`, and adds as much to the kernels of `merged`."""
    for name in names:
        adapted, delta = adapter(getattr(layer, name))
        setattr(layer, name, adapted)
        getattr(merged, name).kernel[...] += delta


@pytest.mark.parametrize("adapter", [lora, lora_linear, own_matmul, own_promotion, intercepted])
def test_both_halves_keep_an_adapter(adapter, patched_linear):
    layer, merged = attention(), attention()
    adapt(adapter, layer, merged, "qkv", "out")
    close(in_halves(layer), served(merged))


def test_both_halves_promote_as_a_replaced_linear_does():
    layer = attention(param_dtype=jnp.bfloat16)
    layer.qkv = nnx.Linear(16, 32, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(1))
    k, _ = jax.eval_shape(lambda: layer.write(X.astype(jnp.bfloat16), None, BATCH))
    assert k.dtype == jnp.bfloat16


@pytest.mark.exhaustive
def test_latent_attention_keeps_an_adapter_on_every_projection():
    layer, merged = latent(top_k=3), latent(top_k=3)
    adapt(lora, layer, merged, "q_down", "q", "kv_down", "out")
    adapt(lora, layer.indexer, merged.indexer, "q", "k", "weights")
    close(served(layer), served(merged))


def test_a_replacement_that_cannot_work_is_refused():
    wide = nnx.Linear(16, 40, rngs=nnx.Rngs(0))
    for layer, name, message in [
        (attention(), "qkv", r"qkv must give an array of \[tokens=6, 32\], but .* \[6, 40\]"),
        (latent(), "kv_down", r"kv_down must give an array of \[tokens=6, 12\]"),
        (latent(), "k_up", "k_up must be a parameter .* but it is a Linear"),
    ]:
        setattr(layer, name, wide)
        with pytest.raises((TypeError, ValueError), match=message):
            nnx.eval_shape(in_halves if name == "qkv" else served, layer)


def as_in_an_engine(model):
    weights = Weights(model)
    return jax.jit(lambda arrays: served(weights.model(arrays)))(weights.arrays)


@pytest.mark.parametrize("adapter", [lora, intercepted])
def test_the_engines_transposed_kernels_keep_an_adapter(adapter, patched_linear):
    layer, merged = attention(), attention()
    adapt(adapter, layer, merged, "qkv")
    close(as_in_an_engine(layer), served(merged))


def test_linens_interceptors_see_the_projections():
    def doubled(call, args, options, context):
        y = call(*args, **options)
        return 2 * y if (context.module.name, context.method_name) == ("qkv", "__call__") else y

    layer, merged = jpa.linen.PagedAttention(16, **FIELDS), attention()
    merged.qkv.kernel[...] *= 2
    variables = {"params": nnx.to_pure_dict(nnx.state(attention()))}

    def halves(layer):
        return layer.attend(X, layer.write(X, layer.init_cache(**SIZES), BATCH), BATCH)

    with linen.intercept_methods(doubled):
        close(jax.jit(lambda: layer.apply(variables, method=halves))(), served(merged))


def decoder(mesh=None, **fields):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 4, "num_kv_heads": 2}
    config = jpa.models.DecoderConfig(vocab_size=32, num_layers=1, head_dim=4, **sizes | fields)
    options = {"dtype": jnp.float32, "implementation": "reference", "mesh": mesh}
    return jpa.models.Decoder(config, **options, rngs=nnx.Rngs(0))


@nnx.jit
def logits(model):
    return model.logits(model(IDS, model.init_caches(**SIZES), BATCH)[0])


def adapt_decoder(model, merged, around_table):
    adapt(lora, model.layers[0], merged.layers[0], "gate_up", "down")
    table, head = model.unembed, nnx.Linear(16, 32, use_bias=False, rngs=nnx.Rngs(0))
    head.kernel[...] = merged.unembed.embedding[...].T
    model.unembed, delta = lora(head)
    if around_table:
        model.unembed.base_module = table
    merged.unembed.embedding[...] += delta.T


@pytest.mark.parametrize("around_table", [False, True])
def test_a_decoder_keeps_adapters_on_its_mlp_and_its_head(around_table):
    model, merged = decoder(tie_embeddings=False), decoder(tie_embeddings=False)
    adapt_decoder(model, merged, around_table)
    close(logits(model), logits(merged))


def test_a_head_is_asked_for_its_logits_or_refused():
    class Doubled(nnx.Embed):
        def __call__(self, ids):
            return 2 * super().__call__(ids)

    class DoubledBothWays(Doubled):
        def attend(self, hidden):
            return 2 * super().attend(hidden)

    model = decoder(tie_embeddings=False)
    table = model.unembed
    model.unembed = DoubledBothWays(32, 16, rngs=nnx.Rngs(0))
    close(model.logits(X), 2 * X @ np.asarray(model.unembed.embedding[...]).T)
    for model.unembed in Doubled(32, 16, rngs=nnx.Rngs(0)), nnx.Sequential(table):
        with pytest.raises(TypeError, match=r"unembed is a \w+, .* give it a method attend"):
            model.logits(X)
    model.unembed = nnx.LoRA(16, 2, 1, base_module=table, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="unembed is a LoRA from 16 to 1 features"):
        model.logits(X)
    model.embed, model.unembed = nnx.Sequential(table), None
    with pytest.raises(TypeError, match="embed is a Sequential"):
        model.logits(X)


def qwix_lora(path=".*", **options):
    qwix = pytest.importorskip("qwix")
    return qwix.LoraProvider(
        module_path=path, rank=2, alpha=2, lora_b_initializer=NORMAL, **options
    )


def with_qwix(layer, provider, cache=None):
    qwix = pytest.importorskip("qwix")
    return qwix.apply_lora_to_model(layer, provider, X, cache, BATCH, rngs=nnx.Rngs(1))


def merged_into(plain, params):
    """`plain`, with the parameters of a tree that has qwix's adapters."""

    def merge(tree):
        if not isinstance(tree, dict):
            return tree
        own = {name: merge(x) for name, x in tree.items() if "_lora_" not in str(name)}
        for name in own:
            if f"{name}_lora_a" in tree:
                spec = "ir,ro->io" if name == "kernel" else "cr,rhd->hcd"
                own[name] += jnp.einsum(spec, tree[f"{name}_lora_a"], tree[f"{name}_lora_b"])
        return own

    nnx.update(plain, merge(params))
    return plain


def params_of(layer):
    return nnx.to_pure_dict(jpa.nn.gather_state(layer))


def test_qwix_adapts_a_call_its_halves_and_the_engine_alike():
    layer = with_qwix(attention(), qwix_lora())
    want = served(merged_into(attention(), params_of(layer)))
    assert abs(want - served(attention())).max() > 0.1
    close([served(layer), in_halves(layer), as_in_an_engine(layer)], [want] * 3)


@pytest.mark.exhaustive
def test_qwix_adapts_a_decoder_for_the_engine_and_for_rollout():
    qwix = pytest.importorskip("qwix")
    model = qwix.apply_lora_to_model(decoder(), qwix_lora(), IDS, None, BATCH, rngs=nnx.Rngs(1))
    merged = merged_into(decoder(), params_of(model))
    want = jax.nn.log_softmax(logits(merged)[-1])
    assert abs(want - jax.nn.log_softmax(logits(decoder())[-1])).max() > 0.1
    params = jpa.SamplingParams(max_tokens=1, temperature=0)
    (out,) = jpa.Engine(model, **SIZES).generate([IDS.tolist()], params)
    close(out.logprobs, [want.max()])
    drawn = jpa.rollout(model, IDS[None], [6], jax.random.key(0), params)
    close(drawn.logprobs[0], [want.max()])


def test_a_layer_outside_the_method_that_qwix_wrapped_is_refused():
    model = with_qwix(nnx.Sequential(attention()), qwix_lora())
    with pytest.raises(
        ValueError, match=r"PagedAttention\.write would leave out its qwix adapters"
    ):
        model.layers[0].write(X, None, BATCH)


@pytest.mark.parametrize("cached", [False, True], ids=["made uncached", "made cached"])
@pytest.mark.slow
def test_qwix_adapts_the_absorbed_form_as_the_expanded_one(cached):
    layer = with_qwix(latent(), qwix_lora(), latent().init_cache(**SIZES) if cached else None)
    params = params_of(layer)
    assert {"k_up_lora_a", "v_up_lora_a"} < params.keys()
    close(served(layer), served(merged_into(latent(), params)))


def test_qwix_adapts_the_linen_layer():
    qwix = pytest.importorskip("qwix")
    layer = qwix.apply_lora_to_model(jpa.linen.PagedAttention(16, **FIELDS), qwix_lora())
    cache = layer.init_cache(**SIZES)
    (y, _), variables = jax.jit(layer.init_with_output)(jax.random.key(0), X, cache, BATCH)
    assert "kernel_lora_a" in variables["params"]["qkv"]
    close(y, served(merged_into(attention(), variables["params"])))
    with pytest.raises(ValueError, match="write would leave out its qwix adapters"):
        layer.apply(variables, X, cache, BATCH, method="write")


@pytest.mark.exhaustive
def test_qwix_adapts_quantized_weights():
    layer = with_qwix(attention(), qwix_lora(weight_qtype="int8"))
    assert abs(served(layer) - served(attention())).max() > 0.1
    close([in_halves(layer), as_in_an_engine(layer)], [served(layer)] * 2)
    layer = with_qwix(latent(), qwix_lora(weight_qtype="int8"))
    close(served(layer), layer(X, None, BATCH)[0])


@pytest.mark.slow
def test_qwix_quantizes_the_projections_and_not_attention():
    """A quantized trace of attention would also be handed to the next plain layer."""
    qwix = pytest.importorskip("qwix")
    rules = [qwix.QuantizationRule(weight_qtype="int8", act_qtype="int4")]
    fields = {"head_dim": 6}  # That no other test has traced.
    qwix.quantize_model(attention(**fields), qwix.PtqProvider(rules), X, None, BATCH)
    layer = attention(**fields)
    close(layer(X, None, BATCH)[0], served(layer))
