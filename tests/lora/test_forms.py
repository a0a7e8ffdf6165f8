"""Every form in which PEFT saves an adapter gives PEFT's logits."""

import copy

import pytest
import torch

import tiny
from adapters import Probe, edit_config, make_adapter, read_tensors, write_tensors

TOWER = r".*vision_model.*\.(q_proj|k_proj|v_proj|out_proj|fc1|fc2)"
CONNECTOR = r".*modality_projection\.proj"
DECODER = r".*text_model.*_proj"
ALL = f"{TOWER}|{CONNECTOR}|{DECODER}"
PREFIX = "base_model.model."


def on(targets, **config):
    """The arguments of PEFT's LoraConfig for an adapter on those modules."""
    return {"target_modules": targets, **config}


TABLE_FORMS = {
    "embedding": on(["embed_tokens"]),
    "head": on(["lm_head"]),
    "embedding and head": on(["embed_tokens", "lm_head"]),
    "dora embedding": on(["embed_tokens"], use_dora=True),
    "dora head": on(["lm_head"], use_dora=True),
    "saved embedding": on(["up_proj"], modules_to_save=["embed_tokens"]),
    "saved head": on(["up_proj"], modules_to_save=["lm_head"]),
    "saved embedding and head": on(["up_proj"], modules_to_save=["embed_tokens", "lm_head"]),
    "tokens as a list": on(["up_proj"], trainable_token_indices=[72, 3, 70]),
    "tokens by module": on(["up_proj"], trainable_token_indices={"embed_tokens": [71, 70]}),
}
TIED_FORMS = TABLE_FORMS | {
    "saved embedding, kept tied": on(
        ["up_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "embedding, kept tied": on(["embed_tokens"], ensure_weight_tying=True),
    "tokens and an adapted head": on(["lm_head"], trainable_token_indices=[72, 70]),
    "saved embedding, adapted head": on(["lm_head"], modules_to_save=["embed_tokens"]),
    "adapted embedding, saved head": on(["embed_tokens"], modules_to_save=["lm_head"]),
    "tokens, kept tied": on(
        ["up_proj"], trainable_token_indices=[72, 70], ensure_weight_tying=True
    ),
}
FORMS = TABLE_FORMS | {
    "tower": on(TOWER),
    "connector": on(CONNECTOR),
    "decoder": on(DECODER),
    "all parts": on(ALL),
    "all-linear": on("all-linear"),
    "q and v without k": on(["q_proj", "v_proj"]),
    "k and gate alone": on(["k_proj", "gate_proj"]),
    "excluded modules": on(["q_proj", "fc1"], exclude_modules=r".*layers\.0.*"),
    "one layer": on(["v_proj", "down_proj"], layers_to_transform=[1], layers_pattern="layers"),
    "rank 1": on(ALL, r=1, lora_alpha=1),
    "odd rank, dropout": on(ALL, r=37, lora_alpha=20, lora_dropout=0.5),
    "rslora": on(ALL, use_rslora=True, lora_alpha=2.5),
    "patterns": on(
        ALL,
        rank_pattern={r"layers\.0\.self_attn\.q_proj": 2, "q_proj": 7, "proj": 3},
        alpha_pattern={r"model\.text_model\..*v_proj": 1, "v_proj": 11, "fc[12]": 3},
    ),
    "patterns with rslora": on(ALL, use_rslora=True, lora_alpha=2, rank_pattern={"k_proj": 9}),
    "dora": on(ALL, use_dora=True),
    "dora on part of a fused layer": on(["v_proj", "up_proj"], use_dora=True),
    "dora with biases": on(ALL, use_dora=True, bias="all"),
    "lora bias": on(TOWER, lora_bias=True),
    "lora bias where the base has none": on(["v_proj", "up_proj", "proj"], lora_bias=True),
    "all biases": on(["q_proj"], bias="all"),
    "biases of the targets": on(["q_proj", "fc2"], bias="lora_only"),
    "saved connector": on(DECODER, modules_to_save=["connector"]),
    "saved norms": on(
        ["up_proj"], modules_to_save=["input_layernorm", "layer_norm2", "post_layernorm", "norm"]
    ),
    "saved tower": on(DECODER, modules_to_save=["vision_model"]),
    "saved part of a fused layer": on(
        ["q_proj", "gate_proj"], modules_to_save=["k_proj", "up_proj"]
    ),
    "position table": on(["position_embedding"]),
    "dora position table": on(["position_embedding"], use_dora=True),
    "convolution": on(["patch_embedding"]),
    "dora convolution": on(["patch_embedding"], use_dora=True),
    "convolution with lora bias": on(["patch_embedding"], lora_bias=True),
    "tokens in the head too": on(
        ["up_proj"], trainable_token_indices={"embed_tokens": [70], "lm_head": [9, 5]}
    ),
}


@pytest.fixture(scope="module")
def probe(tiny_vlm):
    return Probe(tiny_vlm, [tiny.picture(100, 50)])


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return Probe(tiny.save_lm(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True))


@pytest.fixture(scope="module")
def native(probe):
    return probe.start(dtype="auto")


def rename(folder, change):
    tensors = read_tensors(folder)
    renamed = {change(key): tensor for key, tensor in tensors.items()}
    assert renamed.keys() != tensors.keys()
    write_tensors(folder, renamed)


@pytest.mark.parametrize("form", FORMS)
def test_logits_match_peft(probe, native, tmp_path, form):
    adapted = make_adapter(probe.model, tmp_path, **FORMS[form])
    probe.check(adapted, tmp_path)
    torch.testing.assert_close(probe.ours(), probe.base, rtol=0, atol=2e-4)

    expected = probe.theirs(adapted)
    logits = probe.ours(tmp_path, harness=native)
    rounding = (probe.ours(harness=native) - probe.base).norm()
    assert (logits - expected).norm() < 3 * rounding + 1e-3
    assert (logits - expected).norm() < (logits - probe.base).norm()


@pytest.mark.parametrize("form", TIED_FORMS)
def test_logits_match_peft_with_a_tied_head(tied, tmp_path, form):
    tied.check(make_adapter(tied.model, tmp_path, **TIED_FORMS[form]), tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda key: key.removeprefix(PREFIX),
        lambda key: key.replace(".weight", ".default.weight") if ".lora_" in key else key,
        lambda key: key + ".weight" if key.endswith("magnitude_vector") else key,
        lambda key: key + ".default.weight" if key.endswith("magnitude_vector") else key,
        lambda key: key + ".default" if "lora_embedding" in key else key,
    ],
    ids=["no prefix", "adapter name", "magnitude weight", "named magnitude", "named embedding"],
)
def test_other_spellings(probe, tmp_path, change):
    adapted = make_adapter(probe.model, tmp_path, **on(f"{ALL}|.*embed_tokens", use_dora=True))
    rename(tmp_path, change)
    probe.check(adapted, tmp_path)


def test_decoder_alone_with_patterns_on_its_own_paths(probe, tmp_path):
    config = on(f"{DECODER}|lm_head", alpha_pattern={r"model\.text_model\.layers\.1\..*": 13})
    adapted = make_adapter(probe.model, tmp_path, **config)
    rename(tmp_path, lambda key: key.replace("model.text_model.", "model."))
    edit_config(tmp_path, alpha_pattern={r"model\.layers\.1\..*": 13})
    probe.check(adapted, tmp_path)


def test_half_precision_factors(probe, tmp_path):
    adapted = make_adapter(probe.model, tmp_path, **on(ALL))
    rounded = {key: tensor.bfloat16() for key, tensor in read_tensors(tmp_path).items()}
    write_tensors(tmp_path, rounded)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.bfloat16().float()
    probe.check(adapted, tmp_path)


def test_a_table_saved_beside_its_factors_replaces_the_base(probe, tmp_path):
    other = copy.deepcopy(probe.model)
    other.get_input_embeddings().weight.data.mul_(1.5)
    other.get_output_embeddings().weight.data.mul_(0.5)
    adapted = make_adapter(other, tmp_path, **on(["embed_tokens", "lm_head"]))
    assert sum(key.endswith("base_layer.weight") for key in read_tensors(tmp_path)) == 2
    probe.check(adapted, tmp_path)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_a_tied_table_saved_beside_its_factors_replaces_both_ends(tied, tmp_path, target):
    other = copy.deepcopy(tied.model)
    other.get_input_embeddings().weight.data.mul_(1.5)
    tied.check(make_adapter(other, tmp_path, **on([target])), tmp_path)


def test_tower_and_connector_in_a_file_of_their_own(probe, tmp_path):
    adapted = make_adapter(probe.model, tmp_path, **on(DECODER))
    trained = {}
    for name, weight in adapted.get_base_model().named_parameters():
        if "vision_model" in name or "connector" in name:
            trained[name] = weight.data.mul_(1.2)
    write_tensors(tmp_path, trained, "vit.safetensors")
    probe.check(adapted, tmp_path)


def test_what_trainers_add_is_no_obstacle(probe, tmp_path):
    adapted = make_adapter(probe.model, tmp_path, **on(ALL))
    for name in "training_args.bin", "optimizer.pt", "rng_state.pth":
        (tmp_path / name).write_bytes(b"never read")
    for name in "args.json", "additional_config.json", "trainer_state.json":
        (tmp_path / name).write_text("{}")
    tiny.make_tokenizer().save_pretrained(tmp_path)
    edit_config(tmp_path, new_a=None, new_b=False, new_c=[], new_d={})
    edit_config(
        tmp_path, base_model_name_or_path="someone/model-bnb-4bit", target_modules=["nothing"]
    )
    probe.check(adapted, tmp_path)


@pytest.mark.parametrize("start", [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"])
def test_starts_that_leave_the_base_alone(probe, tmp_path, start):
    adapted = make_adapter(probe.model, tmp_path, **on(CONNECTOR))
    edit_config(tmp_path, init_lora_weights=start)
    probe.check(adapted, tmp_path)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (on(ALL), on(ALL, r=3)),
        (on(TOWER), on(DECODER)),
        (on(["q_proj"]), on(["q_proj", "v_proj"], use_rslora=True, lora_alpha=2)),
        (on(ALL), on(ALL, use_dora=True)),
        (on(["q_proj"], use_dora=True), on(["v_proj"])),
        (on(TOWER, lora_bias=True), on(TOWER, lora_bias=True)),
        (on(TOWER, lora_bias=True), on(TOWER, use_dora=True)),
        (on(TOWER, lora_bias=True), on(TOWER, bias="all")),
        (on(DECODER, modules_to_save=["connector"]), on(ALL, use_dora=True)),
        (on(ALL), on(DECODER, modules_to_save=["connector"])),
        (on(CONNECTOR, use_dora=True), on(DECODER, modules_to_save=["connector"])),
        (
            on(["embed_tokens", "patch_embedding"]),
            on(["embed_tokens", "patch_embedding"], use_dora=True),
        ),
        (on(["embed_tokens"]), on(["up_proj"], trainable_token_indices=[70, 72])),
        (on(["lm_head"]), on(["up_proj"], trainable_token_indices={"lm_head": [70, 72]})),
    ],
)
def test_a_second_adapter_trained_on_top_of_a_first(probe, tmp_path, first, second):
    merged = make_adapter(probe.model, tmp_path / "first", 1, **first).merge_and_unload()
    adapted = make_adapter(merged, tmp_path / "second", 2, **second)
    assert not torch.allclose(probe.theirs(adapted), probe.theirs(merged), atol=1e-2)
    probe.check(adapted, tmp_path / "first", tmp_path / "second")


@pytest.mark.slow
def test_all_parts_on_real_weights(smolvlm, tmp_path):
    probe = Probe(smolvlm, [tiny.picture(200, 200)], do_image_splitting=False)
    adapted = make_adapter(probe.model, tmp_path, strength=0.02, **on(ALL))
    probe.check(adapted, tmp_path, tolerance=3e-3)
