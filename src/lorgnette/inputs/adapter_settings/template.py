"""How an adapter's chat template differs from the model's."""

from pathlib import Path

from lorgnette.checkpoints.checkpoint import Json, read_json, template_files, template_in_config
from lorgnette.core.engine_args import EngineArgs
from lorgnette.inputs.adapter_settings.report import SettingsReport
from lorgnette.inputs.templates import check_template
from lorgnette.models.family import Family


def template_change(
    folder: Path, family: Family, args: EngineArgs, report: SettingsReport
) -> str | None:
    """Returns the adapter's chat template, unless it is the model's or an option overrules it."""
    templates = _templates_in(folder)
    if not templates:
        return None
    template = templates[0]
    # A model may have one template for its processor and another for its tokenizer, or one that
    # its authors' code never uses. A trainer may have copied any of them.
    checkpoint = family.checkpoint
    users_templates = []
    if checkpoint.tokenizer_folder != checkpoint.folder:
        users_templates = _templates_in(checkpoint.tokenizer_folder)
    known = _templates_in(checkpoint.folder) + users_templates
    if _as_jinja_reads(template) in map(_as_jinja_reads, known):
        return None

    if args.chat_template is not None:
        report.add("chat template", overruled_by="chat_template")
        return None
    if users_templates:
        report.add("chat template", overruled_by="tokenizer")
        return None
    check_template("Its chat template", template)
    report.add("chat template")
    return template


def _templates_in(folder: Path) -> list[str]:
    """Returns every template in a folder, with the one that transformers would choose first."""
    templates = template_files(folder)
    for name in ("processor_config.json", "tokenizer_config.json"):
        config: Json = read_json(folder / name)
        template = template_in_config(config)
        if template:
            templates.append(template)
    return templates


def _as_jinja_reads(template: object) -> str:
    """Jinja takes every kind of line end as a newline, and drops the last one."""
    return str(template).replace("\r\n", "\n").removesuffix("\n")
