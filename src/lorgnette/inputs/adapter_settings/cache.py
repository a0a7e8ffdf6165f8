"""A `PromptReader` for each of the adapters that were used last."""

import logging
import threading
from collections import OrderedDict
from pathlib import Path

from lorgnette.core.engine_args import EngineArgs
from lorgnette.inputs.adapter_settings.image import levels_between
from lorgnette.inputs.adapter_settings.reading import SettingsReader
from lorgnette.inputs.prompts import PromptReader
from lorgnette.lora.base_model import other_base_warning
from lorgnette.lora.naming import display_name, errors_name_the_adapter
from lorgnette.lora.peft import CONFIG, SETTINGS_FILES, FolderSignature, signature

log = logging.getLogger(__name__)


class ReaderCache:
    """Many threads may call it. Folders are read one at a time, but a cached one never waits."""

    def __init__(self, base: PromptReader, args: EngineArgs, model_option: str | None) -> None:
        """`model_option` is as for `other_base_warning`."""
        self._base = base
        self._args = args
        self._model_option = model_option
        self._settings = SettingsReader(base.family, args)
        self._readers: OrderedDict[FolderSignature, PromptReader] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._reading_lock = threading.Lock()

    def get(self, folder: Path) -> PromptReader:
        """Returns the model's own reader, unless the folder's settings differ at this moment."""
        with errors_name_the_adapter(folder):
            if not (folder / CONFIG).is_file():
                return self._base  # The engine refuses such a folder, and says why.
            key = signature(folder, (CONFIG, *SETTINGS_FILES))
            reader = self._cached(key)
            if reader is not None:
                return reader
            with self._reading_lock:
                # Another thread may have read the same folder while this one waited.
                reader = self._cached(key) or self._read(folder)
                with self._cache_lock:
                    self._readers[key] = reader
                    if len(self._readers) > self._args.max_cpu_loras:
                        self._readers.popitem(last=False)
            return reader

    def forget(self, folder: Path) -> None:
        """Has a folder read again, even if its files look unchanged."""
        folder = folder.resolve()
        with self._cache_lock:
            for key in [key for key in self._readers if key.folder == folder]:
                del self._readers[key]

    def _cached(self, key: FolderSignature) -> PromptReader | None:
        with self._cache_lock:
            if key in self._readers:
                self._readers.move_to_end(key)
            return self._readers.get(key)

    def _read(self, folder: Path) -> PromptReader:
        name = display_name(folder)
        # The warning comes first, since another base explains most refusals.
        base_name = self._settings.other_base(folder)
        if base_name is not None:
            warning = other_base_warning(base_name, self._args.model, self._model_option)
            log.warning("Adapter %s: %s", name, warning)

        family, report = self._settings.read(folder)
        for warning in report.warnings:
            log.warning("Adapter %s: %s", name, warning)
        if report.applied:
            log.info("Adapter %s brings its own settings: %s.", name, "; ".join(report.applied))
        if report.overruled:
            log.info("Adapter %s is served without its %s.", name, "; ".join(report.overruled))
        if family is self._base.family:
            return self._base
        return self._base.for_adapter(family, levels_between(self._base.family, family))
