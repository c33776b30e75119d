"""Selectors, layer decay and Muon read real architectures rightly."""

import fnmatch
import json
import os
import re
import sys
from dataclasses import asdict
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import linen, nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from torch import nn
from transformers.pytorch_utils import Conv1D

import optfactory as of
from optfactory import factory, registry
from optfactory.backends import Backend
from optfactory.recipe.former import former_reading
from optfactory.recipe.groups import assign_groups
from optfactory.recipe.names import NameIndex
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.stacks import with_structure

os.environ.setdefault("KERAS_BACKEND", "jax")
pytestmark = pytest.mark.filterwarnings("error::optfactory.OptFactoryWarning")

SMALL = {
    **{"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8},
    **{"max_position_embeddings": 20, "num_local_experts": 4, "num_experts_per_tok": 1},
}
MODELS = {
    "bert": ("BertForPreTraining", SMALL),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 50, "n_embd": 16, "n_layer": 3, "n_head": 2}),
    "llama": ("LlamaForCausalLM", SMALL),
    "mixtral": ("MixtralForCausalLM", SMALL),
    "gpt_oss": ("GptOssForCausalLM", SMALL),
    "llama4": ("Llama4ForCausalLM", SMALL | {"intermediate_size_mlp": 24}),
    "vit": ("ViTForImageClassification", SMALL | {"image_size": 8, "patch_size": 4}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2},
    ),
}
MUON = {"name": "muon", "lr": 1.0, "weight_decay": 0.0}


@cache
def model_of(name):
    cls = getattr(transformers, MODELS[name][0])
    return cls(cls.config_class(**MODELS[name][1]))


def read(target, *entries, optimizer="sgd"):
    """The recipe, and each parameter's description and group."""
    recipe = of.load_recipe({"optimizer": optimizer, "groups": list(entries)})
    backend = registry.find("backends", factory.infer_backend(target), Backend)
    infos = with_structure(recipe, backend.describe(target))
    assert with_structure(recipe, infos) == infos
    return recipe, infos, assign_groups(recipe, infos)


def selected(target, **selectors):
    _, infos, groups = read(target, {**selectors, "frozen": True})
    return {info.name for info, group in zip(infos, groups, strict=True) if not group}


def below_last(target, **entry):
    """How many factors of layer decay each parameter gets."""
    _, infos, groups = read(target, {"layer_decay": 0.5, **entry})
    return {x.name: -np.log2(group.lr_scale) for x, group in zip(infos, groups, strict=True)}


def with_muon(target, *entries):
    _, infos, groups = read(target, *entries, optimizer="muon")
    return {
        x.name for x, group in zip(infos, groups, strict=True) if group.optimizer.name == "muon"
    }


def arrays(names, shape=(2, 2)):
    return {name: np.zeros(shape) for name in names}


def owned_by(model, classes):
    modules = [module for module in model.modules() if isinstance(module, classes)]
    owned = {param for module in modules for param in module.parameters(recurse=False)}
    return {name for name, param in model.named_parameters() if param in owned}


def muon_moves(target, params, grads):
    """How far two steps move each parameter: one on these gradients, and one on their cubes."""
    optimizer, before = of.build({"optimizer": MUON}, target), [p.detach().clone() for p in params]
    for turn in (lambda g: g, lambda g: g**3):
        for param, grad in zip(params, grads, strict=True):
            param.grad = turn(grad)
        optimizer.step()
    return [param.detach() - old for param, old in zip(params, before, strict=True)]


def alone(grad):
    """How a `Linear` moves whose gradient this is."""
    layer = nn.Linear(*reversed(grad.shape), bias=False)
    return muon_moves(layer, [layer.weight], [grad.contiguous()])[0]


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "mixtral", "vit"])
def test_selectors_on_transformers(name):
    model = model_of(name)
    params = dict(model.named_parameters())
    embeddings = owned_by(model, nn.Embedding)
    norms = {key for key in params if re.search("norm|ln_", key, re.I)}
    experts = {key for key in params if re.search(r"experts|mlp\.gate\.", key)}
    linear = owned_by(model, (nn.Linear, Conv1D)) - embeddings - {"cls.predictions.bias"}
    assert selected(model, kind="linear") == linear | experts
    assert selected(model, kind="embedding", optional=True) == embeddings
    assert selected(model, kind="norm") == norms
    assert (
        selected(model, kind="rms_norm" if name in ("llama", "mixtral") else "layer_norm") == norms
    )
    assert selected(model, max_ndim=1) == {key for key, p in params.items() if p.ndim == 1}
    assert selected(model, min_ndim=2, max_ndim=2) == experts | {
        key for key, p in params.items() if p.ndim == 2
    }


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "mixtral", "vit"])
def test_layer_decay_on_transformers(name):
    model, expected = model_of(name), {}
    for key, _ in model.named_parameters():
        layer = re.search(r"\.(\d)\.", key)
        expected[key] = 2 - int(layer[1]) if layer else 3 if re.search("embed|w[tp]e", key) else 0
    optimizer = of.build({"optimizer": "sgd", "groups": [{"layer_decay": 0.5}]}, model, lr=1.0)
    rates = {key: group["lr"] for group in optimizer.param_groups for key in group["param_names"]}
    assert rates == {key: 0.5**depth for key, depth in expected.items()}
    assert below_last(list(model.named_parameters())) == expected
    assert below_last(arrays(sorted(expected))) == expected


def test_a_decoder_follows_its_encoder():
    depths = below_last(model_of("t5"))
    starts = {"shared": 4, "encoder.block.0": 3, "encoder.block.1": 2, "encoder.final": 2}
    starts |= {"decoder.block.0": 1, "decoder.block.1": 0, "decoder.final": 0}
    assert depths == {
        key: next(n for x, n in starts.items() if key.startswith(x)) for key in depths
    }
    assert below_last(arrays(sorted(depths))) == depths


NAMED = {
    "timm's ViT": "cls_token:2 pos_embed:2 patch_embed.proj.w:2 blocks.0.norm1.w:1 "
    "blocks.0.mlp.fc2.w:1 blocks.1.norm2.w:0 norm.w:0 fc_norm.w:0 head.w:0",
    "timm's ConvNeXt": "stem.0.w:2 stem.1.w:2 stages.0.blocks.0.gamma:1 stages.0.blocks.1.gamma:1 "
    "stages.1.downsample.0.w:0 stages.1.blocks.0.mlp.fc1.w:0 head.norm.w:0 head.fc.w:0",
    "nested lists": "embeddings.patch.0.w:3 embeddings.patch.2.w:3 h.0.ln_1.w:2 h.2.ln_1.w:1 "
    "h.10.ln_2.w:0 ln_f.w:0 classifier.0.w:0 classifier.2.w:0",
    "Flax's own names": "Embed_0.embedding:2 Block_0.Dense_1.kernel:1 Block_1.Dense_0.kernel:0 "
    "LayerNorm_0.scale:0 head.Dense_0.kernel:0 head.Dense_1.kernel:0",
    "a backbone in a Sequential": "0.embed.w:2 0.layers.0.fc.w:1 0.layers.1.fc.w:0 1.w:0",
    "a plain Sequential": "0.w:2 2.w:1 10.w:0",
    "a perceptron": "fc1.w:2 bn1.w:2 fc2.w:1 bn2.w:1 fc3.w:0",
    "LeNet": "stem.w:4 conv1.w:3 conv2.w:2 fc1.w:1 fc2.w:0",
    "bare weights": "w1:1 b1:1 w2:0 b2:0",
    "Haiku": "mlp.linear.w:2 mlp.linear_1.w:1 mlp.linear_2.w:0",
    "lists side by side": "convs.0.w:1 convs.1.w:0 norms.0.w:1 norms.1.w:0",
    "LoRA": "base_model.model.gpt2.h.0.attn.lora_A.default.weight:1 "
    "base_model.model.gpt2.h.1.attn.lora_A.default.weight:0 "
    "base_model.model.score.modules_to_save.default.weight:0",
}
IN_ORDER = {
    "ResNet": "conv1.w:2 bn1.w:2 layer1.0.conv1.w:1 layer1.1.bn2.w:1 layer2.0.conv1.w:0 fc.w:0",
    "odd names": "lift.w:2 conv2d.w:2 blocks.0.fc.w:1 blocks.1.fc.w:0 fc1.w:0 fc2.w:0",
    "odd layers": "stem.w:4 mix1.w:3 mix2.w:2 fc1.w:1 fc2.w:0",
}


@pytest.mark.parametrize("case", [*NAMED, *IN_ORDER])
def test_layer_decay_by_names(case):
    pairs = (item.split(":") for item in (NAMED | IN_ORDER)[case].split())
    expected = {name: int(depth) for name, depth in pairs}
    assert below_last(arrays(expected)) == expected
    if case in NAMED:
        assert below_last(arrays(sorted(expected))) == expected
    else:
        with pytest.raises(of.OptFactoryError, match="Cannot tell .* under 'layers'"):
            below_last(arrays(sorted(expected)))


def test_layers_that_are_added_later_count_the_earlier_ones():
    recipe, infos, groups = read(model_of("llama"), {"layer_decay": 0.5})
    cut = next(i for i, info in enumerate(infos) if ".2." in info.name)
    assert assign_groups(recipe, infos[:cut], infos[cut:]) == groups[:cut]
    with pytest.raises(of.OptFactoryError, match="would change other layers' rates"):
        assign_groups(recipe, infos[cut:], infos[:cut])


def test_towers_are_each_decayed_from_their_last_layer():
    text, vision = SMALL | {"num_hidden_layers": 2}, SMALL | {"image_size": 8, "patch_size": 4}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    expected = {}
    for key, _ in model.named_parameters():
        count, layer = 2 if key.startswith("text") else 3, re.search(r"\.(\d)\.", key)
        is_input = re.search("embeddings|pre_", key)
        expected[key] = count - 1 - int(layer[1]) if layer else count if is_input else 0
    assert below_last(model) == expected
    assert (
        below_last({k: np.zeros(p.shape) for k, p in sorted(model.named_parameters())}) == expected
    )


SHAPED = {
    "a trunk and its branches": {
        **{"actor.0.weight": (5, 8, 1), "actor.2.weight": (3, 5, 0)},
        **{"critic.0.weight": (6, 8, 1), "critic.2.weight": (1, 6, 0)},
        **{"trunk.0.weight": (7, 4, 3), "trunk.2.weight": (8, 7, 2)},
    },
    "Flax's LeNet": {
        **{"Conv_0.kernel": (3, 3, 1, 4, 3), "Conv_1.kernel": (3, 3, 4, 8, 2)},
        **{"Dense_0.kernel": (32, 6, 1), "Dense_1.kernel": (6, 2, 0)},
    },
    "Flax's generator": {
        **{"Conv_0.kernel": (3, 3, 8, 4, 1), "Conv_1.kernel": (3, 3, 4, 1, 0)},
        **{"Dense_0.kernel": (5, 6, 3), "Dense_1.kernel": (6, 32, 2)},
    },
    "Flax's ResNet": {
        **{"Conv_0.kernel": (3, 3, 1, 4, 2), "GroupNorm_0.scale": (4, 2)},
        **{"Res_0.Conv_0.kernel": (3, 3, 4, 4, 1), "Res_1.Conv_0.kernel": (3, 3, 4, 4, 0)},
        **{"Dense_0.kernel": (4, 2, 0), "temperature": (0,)},
    },
    "AlexNet": {"conv1.W": (2, 2, 2), "conv2.W": (2, 2, 1), "fc3.W": (2, 2, 0)},
}


@pytest.mark.parametrize("case", SHAPED)
def test_shapes_order_what_is_sorted_by_name(case):
    """Each tuple is a shape, and then the depth."""
    model = tree(drawn({name: x[:-1] for name, x in SHAPED[case].items()}))
    assert below_last(model) == {name: x[-1] for name, x in SHAPED[case].items()}


def test_layers_takes_several_globs_for_a_level():
    names = [f"{tower}.{x}" for tower in ("text", "image") for x in ("in", "h.0.w", "h.1.w")]
    entry = {"layers": [["text.in", "image.in"], ["text.h.#.*", "image.h.#.*"]]}
    assert list(below_last(arrays(names), **entry).values()) == [2, 1, 0] * 2
    assert list(below_last(arrays(names), layers="*#*").values()) == [0, 1, 0] * 2
    recipe = read(arrays(names), {"layer_decay": 0.5, **entry})[0]
    assert of.load_recipe(json.loads(json.dumps(recipe.to_dict()))) == recipe


@pytest.mark.parametrize("name", MODELS)
def test_muon_takes_the_hidden_matrices(name):
    model = model_of(name)
    outer = r"embed_tokens|_embeddings(\.weight)?$|w[tp]e|shared\.|cls_token|bias"
    outer += "|lm_head|classifier|seq_relationship"
    params = dict(model.named_parameters())
    hidden = {key for key, p in params.items() if p.ndim > 1 and not re.search(outer, key)}
    assert with_muon(model) == hidden
    assert with_muon(list(params.items())) == hidden
    assert with_muon({key: np.zeros(p.shape) for key, p in params.items()}) == hidden


@pytest.mark.parametrize("target", [lambda model: model, nn.Module.named_parameters])
@pytest.mark.parametrize("name", ["gpt2", "mixtral", "gpt_oss", "llama4"])
def test_each_matrix_moves_as_a_linear_layer_would(name, target):
    model = model_of(name)
    params = dict(model.named_parameters())
    torch.manual_seed(0)
    grads = [torch.randn_like(param) for param in params.values()]
    moves = muon_moves(target(model), list(params.values()), grads)
    found = [
        pair
        for key, *pair in zip(params, grads, moves, strict=True)
        if re.search(r"\.0\..*(c_\w+\.weight|experts\.\w+_proj)$", key)
    ]
    assert len(found) == (4 if name == "gpt2" else 2)
    for grads, moves in found:
        for grad, move in zip(grads, moves, strict=True) if grads.ndim == 3 else [(grads, moves)]:
            expected = alone(grad) if name == "mixtral" else alone(grad.T).T
            torch.testing.assert_close(move, expected, atol=1e-4, rtol=0)


def test_only_a_convolution_is_flattened():
    layers = nn.ModuleDict({"a": nn.Conv1d(4, 6, 3), "b": nn.ConvTranspose1d(6, 4, 3)})
    layers.bank = nn.Parameter(torch.zeros(6, 4, 3))
    grad = torch.randn(6, 4, 3, generator=torch.manual_seed(0))
    *convolved, bank = muon_moves(
        layers, [layers.a.weight, layers.b.weight, layers.bank], [grad] * 3
    )
    for move in convolved:
        torch.testing.assert_close(move.flatten(1), alone(grad.flatten(1)), atol=1e-4, rtol=0)
    torch.testing.assert_close(bank, torch.stack([*map(alone, grad)]), atol=1e-4, rtol=0)


def test_other_weights_of_three_axes():
    shapes = {"causal.weight": (6, 4, 3), "attn.q": (8, 2, 4), "mlp.w1": (4, 6, 8)}
    model = nn.ModuleDict({name.split(".")[0]: nn.Module() for name in shapes})
    for name, shape in shapes.items():
        layer, own = name.split(".")
        model[layer].register_parameter(own, nn.Parameter(torch.zeros(shape)))
    for target in (model, list(model.named_parameters())):
        assert [info.name for info in read(target)[1] if info.stack] == ["mlp.w1"]
    bare = [torch.zeros(shape) for shape in [(4, 32, 32), (32, 32, 3), (64, 16, 31)]]
    assert [info.stack for info in read(bare)[1]] == [1, 0, 0]


def test_named_parameters_of_any_name_give_muon_what_the_model_does():
    layers = {"encoder": nn.Embedding(9, 4), "rnn": nn.RNN(4, 4), "decoder": nn.Linear(4, 9)}
    roberta = transformers.RobertaForMaskedLM(transformers.RobertaConfig(**SMALL))
    for model in (nn.ModuleDict(layers), roberta):
        assert with_muon(list(model.named_parameters())) == with_muon(model)
    assert "lm_head.dense.weight" in with_muon(roberta)
    attention = arrays(["query.kernel", "out.kernel"])
    assert with_muon(attention) == attention.keys()


def test_a_head_is_found_by_name_or_by_shape():
    def plain(outputs):
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, outputs))

    assert with_muon(plain(3)) == {"1.weight", "2.weight"}
    assert with_muon(plain(9)) == {"1.weight"}
    assert with_muon(nn.ModuleDict({"classifier": plain(3)[1:]})) == {"classifier.1.weight"}
    shapes = {"layers.0.q.lora_A.default.weight": (2, 4), "lm_head.lora_A.default.weight": (2, 4)}
    shapes |= {"lm_head.lora_B.default.weight": (9, 2), "embed.lora_embedding_A.default": (2, 9)}
    assert with_muon({k: np.zeros(x) for k, x in shapes.items()}) == {next(iter(shapes))}


def test_bare_parameters_warn_once_if_they_mix_matrices_and_vectors():
    model = model_of("llama")
    with pytest.warns(of.OptFactoryWarning, match="kinds are unknown") as caught:
        former_reading(*read(list(model.parameters()), optimizer="muon"))
    assert len(caught) == 1
    of.build("muon", [param for param in model.parameters() if param.ndim == 2])


class Block(linen.Module):
    use_bias: bool

    @linen.compact
    def __call__(self, x, _=None):
        y = linen.MultiHeadDotProductAttention(2, use_bias=self.use_bias)(x)
        y = linen.Dense(12, use_bias=self.use_bias, name="up")(linen.RMSNorm()(y))
        return x + linen.Dense(8, use_bias=self.use_bias, name="down")(y), None


class Scanned(linen.Module):
    use_bias: bool

    @linen.compact
    def __call__(self, tokens):
        stack = linen.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        x, _ = stack(self.use_bias, name="layers")(linen.Embed(20, 8)(tokens), None)
        return linen.Dense(20, use_bias=self.use_bias)(linen.RMSNorm()(x))


@cache
def scanned_shapes(use_bias):
    variables = jax.eval_shape(Scanned(use_bias).init, jax.random.key(0), jnp.zeros((1, 2), int))
    return {key: x.shape for key, x in flatten_dict(variables["params"], sep=".").items()}


def tree(flat):
    return unflatten_dict({key: jnp.asarray(x) for key, x in flat.items()}, sep=".")


def unrolled(flat):
    stacked = {key: x for key, x in flat.items() if key.startswith("layers.")}
    apart = {f"layers_{i}{key[6:]}": x[i] for key, x in stacked.items() for i in range(3)}
    return {key: x for key, x in flat.items() if key not in stacked} | apart


def jax_updates(recipe, flat):
    tx = of.build(recipe, params := tree(flat))
    grads = tree({key: np.sin(7 * x) for key, x in flat.items()})
    updates, _ = tx.update(grads, tx.init(params), params)
    return {key: np.array(x) for key, x in flatten_dict(updates, sep=".").items()}


def drawn(shapes):
    rng = np.random.default_rng(0)
    return {key: rng.standard_normal(shape, "float32") for key, shape in shapes.items()}


@pytest.mark.parametrize(
    ("optimizer", "use_bias", "layers"),
    [
        ({"name": "muon", "ns_steps": 2}, True, {}),
        ({"name": "sgd"}, False, {"layers": ["Embed*", "layers.#.*", "*"]}),
    ],
)
def test_a_scanned_model_moves_as_it_does_unrolled(optimizer, use_bias, layers):
    def recipe(**layers):
        groups = [{"max_ndim": 1, "weight_decay": 0}, {"kind": "linear", "lr_scale": 2}]
        head = {"lr": 0.1, "weight_decay": 0.5, **optimizer}
        return {"optimizer": head, "groups": [*groups, {"layer_decay": 0.5, **layers}]}

    flat = drawn(scanned_shapes(use_bias))
    found = unrolled(jax_updates(recipe(**layers), flat))
    explicit = {"layers": ["Embed*", "layers_#.*", "*"]} if layers else {}
    for key, expected in jax_updates(recipe(**explicit), unrolled(flat)).items():
        np.testing.assert_allclose(found[key], expected, atol=1e-5, err_msg=key)
    depths = below_last(tree(unrolled(flat)))
    assert (depths["Embed_0.embedding"], depths["layers_0.up.kernel"]) == (3, 2)
    assert (depths["RMSNorm_0.scale"], depths["Dense_0.kernel"]) == (0, 0)
    assert "Dense_0.kernel" not in with_muon(tree(flat))


def test_adafactor_factors_a_stacked_kernels_own_axes():
    flat = drawn({"layers.Dense_0.kernel": (3, 4, 6)})
    [weight], [found] = flat.values(), jax_updates({"optimizer": "adafactor"}, flat).values()
    param = nn.Parameter(torch.tensor(weight))
    param.grad = torch.sin(7 * param.detach())
    torch.optim.Adafactor([param]).step()
    np.testing.assert_allclose(found, param.detach().numpy() - weight, atol=1e-6)


def test_nnx_layers_made_by_vmap_are_a_stack():
    class Model(nnx.Module):
        def __init__(self):
            make = nnx.vmap(lambda key: nnx.Linear(4, 6, rngs=nnx.Rngs(key)))
            self.trunk = make(jax.random.split(jax.random.key(0), 3))
            self.stem = nnx.Conv(4, 4, 3, use_bias=False, rngs=nnx.Rngs(0))

    state = nnx.state(nnx.eval_shape(Model), nnx.Param)
    model = jax.tree.map(lambda x: jnp.zeros(x.shape), state)
    assert selected(model, kind="linear") == {"trunk.kernel", "trunk.bias"}
    assert selected(model, max_ndim=1) == {"trunk.bias"}
    stem, *trunk = read(model, {"layer_decay": 0.5})[2]
    assert stem.lr_scale == 0.125 and {group.layer_scales for group in trunk} == {(0.25, 0.5, 1)}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"layers.0.kernel": (3, 4, 6), "layers.1.kernel": (3, 6, 6)}, (6, 4, 3)),
        ({"a.kernel": (3, 4, 6), "a.bias": (6,)}, (6, 4, 3)),
        ({"a.kernel": (8, 2, 3), "a.bias": (2, 3)}, (6, 8)),
        ({"a.query.kernel": (2, 2, 3), "a.query.bias": (2, 3)}, (6, 2)),
        ({"ConvTranspose_0.kernel": (3, 4, 6)}, (4, 6, 3)),
        ({"layers.Conv_0.kernel": (5, 3, 4, 6), "layers.Conv_0.bias": (5, 6)}, (6, 4, 3)),
        ({"blocks.experts.up.kernel": (5, 3, 4, 6), "blocks.norm.scale": (5, 4)}, (6, 4)),
        ({"layers.fc.weight": (5, 6, 4), "layers.fc.bias": (5, 6)}, (6, 4)),
    ],
)
def test_one_layer_of_a_pytree_has_pytorchs_shape(shapes, expected):
    infos = {info.name: info for info in read(tree(drawn(shapes)))[1]}
    assert infos[next(iter(shapes))].layer_shape == expected


def test_a_recipe_says_what_is_stacked():
    flat = drawn({"trunk.kernel": (3, 4, 6)})
    recipe = {"optimizer": MUON, "groups": [{"stack": "layers", "layer_decay": 0.5}]}
    [found] = jax_updates(recipe, flat).values()
    params = {str(i): np.zeros((6, 4), "float32") for i in range(3)}
    grads = np.sin(7 * flat["trunk.kernel"])
    of.build({"optimizer": MUON}, params).step({str(i): grads[i].T for i in range(3)})
    expected = [0.5 ** (2 - i) * params[str(i)].T for i in range(3)]
    np.testing.assert_allclose(found, expected, atol=1e-4)

    stacked = {"w": np.zeros((3, 6, 4), "float32")}
    of.build(recipe | {"groups": [{"stack": "experts"}]}, stacked).step({"w": grads.mT})
    np.testing.assert_allclose(stacked["w"], list(params.values()), atol=1e-4)
    assert not any(info.stack for info in read(model_of("gpt_oss"), {"stack": "none"})[1])
    for entry, message in [
        (recipe["groups"][0], "one rate"),
        ({"stack": ["experts"] * 4}, "too few axes"),
        ({"stack": "layers", "min_ndim": 3}, "select by name"),
        ({"stack": ["experts", "layers"]}, "only the first"),
    ]:
        with pytest.raises(of.OptFactoryError, match=message):
            of.build(recipe | {"groups": [entry]}, stacked)


def keras_model():
    import keras

    layers = [keras.layers.Embedding(9, 4), keras.layers.Dense(5), keras.layers.Dense(4)]
    return keras.Sequential([keras.Input([3]), *layers, keras.layers.Dense(2, name="head")])


def chainer_model():
    import optfactory.backends.chainer  # noqa: F401, I001
    from chainer import Chain, ChainList, links

    blocks = ChainList(links.Linear(4, 5), links.Linear(5, 4))
    return Chain(words=links.EmbedID(9, 4), blocks=blocks, classifier=links.Linear(4, 2))


@pytest.mark.parametrize("make", [keras_model, chainer_model])
def test_other_frameworks_models(make):
    model = make()
    infos, depths = read(model)[1], below_last(model)
    matrices = {info.canonical_shape: info.name for info in infos if len(info.shape) == 2}
    assert [depths[matrices[shape]] for shape in [(9, 4), (5, 4), (4, 5), (2, 4)]] == [2, 1, 0, 0]
    assert with_muon(model) == {matrices[5, 4], matrices[4, 5]}


def test_keras_experts_are_a_stack():
    import keras

    layer = keras.layers.EinsumDense("bed,edf->bef", (3, 6))
    layer.build((None, 3, 4))
    assert [(info.stack, info.layer_shape) for info in read(layer)[1]] == [(1, (6, 4))]


def test_the_former_reading_is_the_first_releases():
    def former(name, *entries):
        infos, groups = former_reading(*read(model_of(name), *entries, optimizer="muon"))
        json.dumps([asdict(info) for info in infos])
        assert not any(x.axes or x.stack or x.role or x.former for x in infos)
        pairs = zip(infos, groups, strict=True)
        return {x.name: (x.kind, group.optimizer.name, group.lr_scale) for x, group in pairs}

    assert former("gpt2")["transformer.h.0.mlp.c_fc.weight"] == ("other", "muon", 1)
    mixtral = former("mixtral", {"layer_decay": 0.5})
    assert mixtral["lm_head.weight"] == ("linear", "muon", 1)
    assert mixtral["model.embed_tokens.weight"] == ("embedding", "adamw", 1)
    assert mixtral["model.layers.0.mlp.experts.down_proj"] == ("other", "muon", 0.25)
    assert former_reading(*read(model_of("mixtral"), optimizer="adamw")) is None
    assert not any(info.former for info in read(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)))[1])


@pytest.mark.parametrize(
    "entry",
    [
        {"match": ["*.bias", "*.LayerNorm.weight"]},
        {"regex": ["bias", "LayerNorm"]},
        {"exclude": ["*.bias", "*.LayerNorm.weight"]},
        {"kind": ["norm", "conv"]},
        {"layers": ["*.h.#.*", "pooler.*"]},
    ],
)
def test_an_item_that_fits_nothing_is_named(entry):
    [(key, (_, item))] = entry.items()
    entry = entry | {"layer_decay": 0.5}
    with pytest.warns(of.OptFactoryWarning, match=re.escape(f"[0].{key}: {item!r} fits")) as caught:
        read(model_of("gpt2"), entry)
    assert len(caught) == 1
    read(model_of("gpt2"), entry | {"optional": True})


def test_an_optional_kind_spares_the_same_weights_without_the_model():
    model, entry = model_of("gpt2"), {"kind": "layer_norm", "optional": True}
    with pytest.warns(of.OptFactoryWarning, match="shows no layers"):
        assert selected(list(model.named_parameters()), **entry) == owned_by(model, nn.LayerNorm)
        reading = read(list(model.named_parameters()), entry | {"frozen": True})
    assert all(former_reading(*reading)[1])
    for target in (model.parameters(), nn.Sequential(nn.LayerNorm(2)).named_parameters()):
        with pytest.raises(of.OptFactoryError, match="Cannot tell if .* is of kind layer_norm"):
            selected(list(target), **entry)


def test_the_index_of_names_finds_what_a_scan_finds():
    names = [name for name, _ in model_of("bert").named_parameters()] + ["a[0].b*c", "a{2}"]
    index = NameIndex([ParameterInfo(name, ()) for name in names])
    globs = ["*.1.*", "*[01].output*", "*.bia?", "a[[]0].b*", "a[0*", "*[!s].dense*", names[7]]
    patterns = [r"layer\.1\.", r"biass?$", "poolerx*", "query|key", "(?i)POOLER", r"\x70ooler"]
    patterns += [r"layer.\d.out", "poo{1,22}ler", "po{2}ler", r"a\[0\]", "(abc)?key", "key+?"]
    patterns += [
        r"self\.(key|query)",
        r"self\.(key)|pooler",
        r"pooler\(|(key)",
        "pooler[(]|[)]?key",
    ]
    for _ in range(4):
        for glob in globs:
            fits = {i for i, name in enumerate(names) if fnmatch.fnmatchcase(name, glob)}
            assert index.glob(glob) == fits
        for pattern in patterns:
            assert index.regex(pattern) == {i for i, x in enumerate(names) if re.search(pattern, x)}


def calls(function):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    "selector",
    [("match", "blocks.{}.w"), ("match", "*.{}.*"), ("match", "*.{}.w"), ("regex", r"\.{}\.(w|b)")],
)
def test_an_entry_for_each_parameter_costs_linear_time(selector):
    def cost(size):
        key, pattern = selector
        entries = [{key: pattern.format(i), "lr_scale": 1 + i} for i in range(size)]
        recipe = of.load_recipe({"optimizer": "sgd", "groups": entries})
        infos = [ParameterInfo(f"blocks.{i}.w", (2, 2)) for i in range(size)]
        re.purge()
        return calls(lambda: assign_groups(recipe, with_structure(recipe, infos)))

    assert cost(400) < 12 * cost(40)


@pytest.mark.parametrize("scope", ["blocks", "layers"])
def test_convolutions_without_biases_are_no_stack_whatever_their_scope_is_called(scope):
    from optfactory.backends.jax import backend

    kernels = {name: {"kernel": np.zeros((3, 3, 4, 8))} for name in ("down", "up")}
    assert {info.canonical_shape for info in backend.describe({scope: kernels})} == {(8, 4, 3, 3)}
