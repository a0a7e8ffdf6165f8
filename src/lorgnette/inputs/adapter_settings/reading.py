"""Compares all the settings in an adapter's folder with the model's."""

from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from lorgnette.checkpoints.checkpoint import SettingChanges, read_json
from lorgnette.core import checks
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.inputs.adapter_settings.generation import end_id_change, sampling_changes
from lorgnette.inputs.adapter_settings.image import image_changes
from lorgnette.inputs.adapter_settings.report import SettingsReport, describe_change
from lorgnette.inputs.adapter_settings.template import template_change
from lorgnette.inputs.adapter_settings.tokenizer import TokenizerComparer
from lorgnette.inputs.templates import read_template
from lorgnette.inputs.tokenizer import read_special_tokens_map
from lorgnette.lora.base_model import other_base
from lorgnette.lora.peft import CONFIG, SETTINGS_FILES
from lorgnette.models.family import Family
from lorgnette.system.panics import panics_as_errors

_LARGEST_FILE = 1 << 27  # in bytes, which is four times the largest tokenizer.json in use
_TRIAL_SIZE = (512, 512)


class AdapterSettings(NamedTuple):
    family: Family  # the model's own object, if nothing differs
    report: SettingsReport


class SettingsReader:
    """One thread at a time may use it."""

    def __init__(self, family: Family, args: EngineArgs) -> None:
        self._family = family
        self._args = args
        self._tokenizers = TokenizerComparer(family, args.max_cpu_loras)

    def other_base(self, folder: Path) -> str | None:
        """Returns the name of the adapter's base, if that is another model."""
        if self._is_shipped(folder):
            return None
        _check_size(folder / CONFIG)
        config = read_json(folder / CONFIG)
        return other_base(config, self._family.checkpoint, self._args.download_dir)

    def read(self, folder: Path) -> AdapterSettings:
        """Raises InputError or CheckpointError for a setting that cannot be honoured."""
        report = SettingsReport()
        if self._is_shipped(folder):
            return AdapterSettings(self._family, report)
        for name in SETTINGS_FILES:
            _check_size(folder / name)
        try:
            with panics_as_errors():  # The tokenizer is written in Rust.
                changes = self._changes(folder, report)
        except (InputError, CheckpointError):
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"Its tokenizer or chat template is damaged ({checks.show(repr(error))}). "
                "Save them again, or remove their files."
            ) from None
        if not report.applied:
            return AdapterSettings(self._family, report)
        return AdapterSettings(self._changed_family(changes), report)

    def _is_shipped(self, folder: Path) -> bool:
        """An adapter that comes with the model lies among the model's own settings."""
        return folder.samefile(self._family.checkpoint.folder)

    def _changes(self, folder: Path, report: SettingsReport) -> SettingChanges:
        family = self._family
        args = self._args
        image_processor = image_changes(folder, family, args, report)
        template = template_change(folder, family, args, report)
        tokenizer = None
        special_tokens = {}
        if args.tokenizer is None and args.tokenizer_revision is None:
            change, tokens_beyond_model = self._tokenizers.compare(folder)
            if change is not None:
                report.add(change.description)
                tokenizer = change.tokenizer
            special_tokens = self._special_tokens(folder, template, report)
            self._refuse_if_written(tokens_beyond_model, template, special_tokens)
        elif not self._tokenizers.is_copy(folder):
            report.add("tokenizer", overruled_by="tokenizer")
        eos_id = self._eos_id(special_tokens.get("eos_token"), tokenizer)
        return SettingChanges(
            image_processor=image_processor,
            chat_template=template,
            tokenizer=tokenizer,
            special_tokens=special_tokens,
            end_ids=end_id_change(folder, family, args, eos_id, report),
            sampling=sampling_changes(folder, family, args, report),
        )

    def _refuse_if_written(
        self, tokens: tuple[str, ...], template: str | None, special_tokens: dict[str, str]
    ) -> None:
        """Refuses those of `tokens` that the template writes, itself or through a variable."""
        # The end token has a refusal of its own.
        variables = [text for name, text in special_tokens.items() if name != "eos_token"]
        base_template = self._family.chat_template or ""
        for token in tokens:
            # What the model's template writes too, such as <video>, a processor replaces.
            is_inherited = token in base_template or token == self._family.placeholder
            is_in_template = token in (template or "") and not is_inherited
            if is_in_template or token in variables:
                raise InputError(
                    f"Its chat template uses the new token {checks.show(token)}, which the model "
                    "has no embedding for. Merge the adapter into the model that was resized for "
                    "it, or remove the token from its tokenizer."
                )

    def _special_tokens(
        self, folder: Path, template: str | None, report: SettingsReport
    ) -> dict[str, str]:
        """Returns those that differ and have an effect. Trainers often set pad_token, for one."""
        checkpoint = self._family.checkpoint
        base = read_special_tokens_map(checkpoint.tokenizer_folder, checkpoint.tokenizer_config)
        stated = read_special_tokens_map(folder, read_json(folder / "tokenizer_config.json"))
        if template is None:
            template = read_template(self._args.chat_template) or checkpoint.chat_template or ""
        changes = {}
        for name, text in stated.items():
            # Where the model names no end token, a saved one is only the default of its class.
            ends_answers = name == "eos_token" and name in base
            if text != base.get(name) and (ends_answers or name in template):
                report.add(describe_change(f"tokenizer's {name}", text, base.get(name)))
                changes[name] = text
        return changes

    def _eos_id(self, text: str | None, tokenizer: Tokenizer | None) -> int | None:
        if text is None:
            return None
        if tokenizer is None:
            tokenizer = self._family.checkpoint.tokenizer
        token_id: int | None = tokenizer.token_to_id(text)
        if token_id is None or token_id >= self._family.decoder.vocab_size:
            raise InputError(
                f"Its tokenizer's eos_token is {checks.show(text)}, which the model cannot write. "
                "Name a token of the model's vocabulary."
            )
        return token_id

    def _changed_family(self, changes: SettingChanges) -> Family:
        try:
            family = self._family.with_changes(changes)
            if changes.image_processor:
                # This refuses bad settings now, rather than at the first image.
                family.plan(_TRIAL_SIZE, 1, {})
                family.plan(_TRIAL_SIZE, 1, self._args.mm_processor_kwargs)
        except InputError as error:
            cause = str(error).removeprefix("mm_processor_kwargs ")
            raise InputError(f"In its image processor, {cause}") from None
        except (KeyError, TypeError):
            names = ", ".join(changes.image_processor)
            raise InputError(
                f"In its image processor, {names} is not in the model's form. Correct that."
            ) from None
        return family


def _check_size(path: Path) -> None:
    if path.is_file() and path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"Its {path.name} has over {_LARGEST_FILE:,} bytes. Save it again.")
