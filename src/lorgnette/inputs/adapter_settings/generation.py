"""How an adapter's generation config and end tokens differ from the model's."""

from pathlib import Path

from lorgnette.checkpoints.checkpoint import Json, read_json
from lorgnette.core import checks
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.core.sampling import SamplingParams
from lorgnette.inputs.adapter_settings.report import SettingsReport, as_json, describe_change
from lorgnette.inputs.params import FIELDS_BY_CONFIG_KEY, GENERATION_CONFIG
from lorgnette.models.family import Family

# The keys that change transformers' answer but give no default here. Each has the value at which it
# is off, as it is when it is empty.
_UNSUPPORTED: Json = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "stop_strings": None,
    "suppress_tokens": None,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


def sampling_changes(
    folder: Path, family: Family, args: EngineArgs, report: SettingsReport
) -> Json:
    """Returns the defaults that differ, by their field of `SamplingParams`."""
    base = family.checkpoint.read(GENERATION_CONFIG)
    stated = read_json(folder / GENERATION_CONFIG)
    differing = {
        key: value for key, value in stated.items() if value is not None and value != base.get(key)
    }
    if args.generation_config == "auto":
        _warn_of_unsupported(differing, report)
    # A mere copy of the model's file changes nothing, whatever its do_sample says.
    has_own_sampling = bool(differing.keys() & {"do_sample", *FIELDS_BY_CONFIG_KEY})
    if has_own_sampling and stated.get("do_sample") is False:
        differing["temperature"] = 0

    changes = {}
    for key, field in FIELDS_BY_CONFIG_KEY.items():
        if key not in differing or differing[key] == base.get(key):
            continue
        value = differing[key]
        difference = describe_change(f"generation config's {key}", value, base.get(key))
        if args.generation_config != "auto":
            report.add(difference, overruled_by="generation_config")
        elif key in args.override_generation_config:
            report.add(difference, overruled_by="override_generation_config")
        else:
            report.add(difference)
            changes[field] = value
    try:
        SamplingParams(**changes)
    except InputError as error:
        raise InputError(f"In its {GENERATION_CONFIG}, {error}") from None
    return changes


def end_id_change(
    folder: Path, family: Family, args: EngineArgs, eos_id: int | None, report: SettingsReport
) -> frozenset[int] | None:
    """Returns the end tokens, if they differ. `eos_id` is the tokenizer's, if that has changed.

    The tokenizer's counts because PEFT saves no generation config, so a trainer that was given
    another end token may have noted it nowhere else.
    """
    stated = read_json(folder / GENERATION_CONFIG).get("eos_token_id")
    end_ids = set(family.stop_ids)
    if stated not in (None, [], family.checkpoint.read(GENERATION_CONFIG).get("eos_token_id")):
        name = f"eos_token_id in its {GENERATION_CONFIG}"
        listed = stated if isinstance(stated, list) else [stated]
        listed = checks.items(name, listed, Limits.of(args.limits).stop_token_ids)
        last_id = family.decoder.vocab_size - 1
        end_ids = {checks.integer(name, token, 0, last_id) for token in listed}
    if eos_id is not None:
        end_ids.add(eos_id)

    stop_ids = family.stop_ids_with(end_ids)
    if stop_ids == family.stop_ids:
        return None
    difference = describe_change("stop tokens", sorted(stop_ids), sorted(family.stop_ids))
    if "eos_token_id" in family.checkpoint.overrides:
        report.add(difference, overruled_by="hf_overrides")
        return None
    report.add(difference)
    return stop_ids


def _warn_of_unsupported(differing: Json, report: SettingsReport) -> None:
    """They are only defaults for sampling, so they are no reason to refuse the adapter."""
    for key, off in _UNSUPPORTED.items():
        value = differing.get(key)
        if value and value != off:
            report.warnings.append(
                f"Its {GENERATION_CONFIG} sets {key} to {as_json(value)}, which is not supported "
                "and has no effect. Remove that, and use sampling parameters in its place."
            )
