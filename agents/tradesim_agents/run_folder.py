"""The life of the folder that a training run or a study is kept in: claiming, locking, replacing and resuming it.

`tradesim.runs` names the files and reads them. This module decides who may write them, and when.
"""

import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import tradesim
from tradesim import runs
from tradesim.config import Settings, read_toml
from tradesim.engine import MarketSettings
from tradesim.errors import InputError, notify
from tradesim.evaluation import Provenance, read_policy
from tradesim.files import remove_link, write_bytes
from tradesim.holdout import holding_out, locked_holdout
from tradesim.market import Panel, ReadSettings, Source, describe_source
from tradesim.storage import damaged
from tradesim.strategies import Strategy, command_line_name
from tradesim_agents import migrations

TRAIN = "train"  # the command of a training run, whose manifest names none
# These do not alter what is learned, so resumed work may change them. The side data may move, as the bars may,
# because the hash of the bars covers its values.
FREE_ON_RESUME = ("device", "checkpoint_seconds", "tensorboard", "side_data")
RECORDED_LIBRARIES = ("numpy", "numba", "pandas", "gymnasium", "torch", "optuna")

AnySettings = TypeVar("AnySettings", bound=Settings)


def unused_path(name: str) -> Path:
    """Return a path under runs/ that does not exist yet, made of this name and the present time."""
    stem = f"runs/{name}-{datetime.now():%Y%m%d-%H%M%S}"
    path = Path(stem)
    number = 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}")
    return path


def check_is_not_a_file(path: Path, flag: str) -> None:
    """Refuse a path that was given for a folder, through the command-line `flag`, but is a file."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give {flag} a folder.")


def check_same_settings(folder: Path, stored: Settings, asked: Settings, names: Iterable[str], advice: str) -> None:
    """Refuse to go on with the work in `folder` if any of the named settings differs from its stored value.

    `advice` is a sentence that tells the user what to do instead.
    """
    for name in names:
        old = stored.lookup(name)
        new = asked.lookup(name)
        if old != new:
            raise InputError(f"{folder} was started with {name} = {old}, not {new}. {advice}")


class RunFolder:
    """The output folder of one `train`, `walk-forward` or `sweep` command, new or resumed.

    The constructor raises `InputError` if the command may not use the folder, and writes nothing. To write, enter
    `locked()`, and then call `begin` unless `is_resumed` is true.
    """

    def __init__(self, command: str, out: str | Path | None, resume: bool, overwrite: bool) -> None:
        if resume and (out is None or overwrite):
            raise InputError("--resume needs --out DIR, the work to go on with, and cannot be used with --overwrite.")
        self.command = command
        self.path = unused_path(command) if out is None else Path(out).expanduser()
        self.asked_to_resume = resume
        self._is_study = command != TRAIN

        stored = runs.read_manifest(self.path) if resume or self._has_manifest() else {}
        never_began = stored.get("status") == "starting"  # it was killed at once, so there is nothing to keep
        if never_began and resume:
            raise InputError(f"{self.path} was stopped before it began. Run the command again without --resume.")
        self._may_replace = overwrite or never_began
        if stored:
            self._check_command(stored.get("command", TRAIN))

        # A study's own command goes on with it even without --resume, since that replaces nothing.
        is_unfinished_study = self._is_study and bool(stored) and stored.get("status") != "finished"
        self.is_resumed = resume or (is_unfinished_study and not self._may_replace)
        self.manifest: dict[str, Any] = stored if self.is_resumed else {}
        if not self.is_resumed:
            self._check_vacant()

    @property
    def is_finished(self) -> bool:
        """Whether the folder holds this command's finished work, so that nothing is left to do."""
        return self.manifest.get("status") == "finished"

    @property
    def how_to_resume(self) -> str:
        """A sentence that tells the user how to go on with this work after a stop."""
        return f"Go on with --resume --out {self.path}."

    @property
    def how_to_restart(self) -> str:
        """A clause for error messages that tells the user how to start again, such as "start a new run"."""
        if self._is_study:
            return "choose another --out, or replace it with --overwrite"
        if (self.path / runs.POLICY).exists():
            return f"start a new run with --init-from {self.path}"
        return "start a new run"

    def stored_result(self) -> dict[str, Any]:
        """Return the result that a finished run saved in manifest.json, and tell the user that it is complete."""
        notify(f"{self.path} has already finished, so there is nothing to resume.")
        return migrations.upgrade_result(self.manifest["result"])

    def resumed_settings(
        self, kind: type[AnySettings], given: dict[str, Any], may_change: Collection[str] = ()
    ) -> AnySettings:
        """Return the settings for a resumed run, and raise `InputError` if `given` conflicts with the stored ones.

        Only those named in `may_change`, the device, the checkpoint interval and `tensorboard` may differ. With
        --resume, settings that are not given keep their stored values. A walk-forward or sweep that is continued by
        repeating its command, without --resume, must be given all of its original settings.
        """
        config = self._read_config()
        takes_stored = self.asked_to_resume
        if not takes_stored and migrations.had_other_defaults(config, self.manifest):
            notify(f"{self.path} was started under other defaults, so it goes on with its stored settings.")
            takes_stored = True
        config = migrations.upgrade_config(config)
        asked = kind.parse(config if takes_stored else {}, given)
        fixed = [name for name, _ in kind.leaves() if name not in (*may_change, *FREE_ON_RESUME)]
        advice = f"To use other settings, {self.how_to_restart}."
        check_same_settings(self.path, kind.parse(config), asked, fixed, advice)
        return asked

    def stored_settings(self, kind: type[AnySettings]) -> AnySettings:
        """Return the settings that the run in this folder began with, parsed from config.toml into the class `kind`."""
        return kind.parse(migrations.upgrade_config(self._read_config()))

    def resumed_bars(self, bars: Source, settings: ReadSettings) -> Panel:
        """Read the price data for a resumed run, and raise `InputError` if it differs from what the run began on.

        With --resume and no `bars`, the data is read from the path recorded in manifest.json.
        """
        try:
            source = self.manifest["data"]["source"]
            digest = self.manifest["data"]["sha256"]
        except (KeyError, TypeError) as error:
            raise damaged(self.path / runs.MANIFEST, error) from None
        bars = self.source_of(bars)

        release = str(self.manifest["versions"]["tradesim"])
        try:
            with holding_out(self.manifest.get("holdout")):
                panel = migrations.read_stored_bars(bars, settings, digest, release)
        except InputError as error:
            raise InputError(f"{error} If the bars have moved, give their new path with --resume.") from None
        if panel.digest != digest:
            side_data = ", with the same side data" if settings.side_data else ""
            holdout = locked_holdout(bars)
            is_new_holdout = holdout not in (None, self.manifest.get("holdout"))
            hidden = f"The bars from {holdout} on have been held out since. " if is_new_holdout else ""
            raise InputError(
                f"These are not the bars that {self.path} was started on ({source}{side_data}). {hidden}"
                f"Resume with the same bars, or {self.how_to_restart}."
            )
        return panel

    def source_of(self, bars: Source) -> Source:
        """Return the bars that the user gave or, with --resume and none, the source that manifest.json records."""
        if bars is not None or not self.asked_to_resume:
            return bars
        source = self.manifest["data"]["source"]
        if source == "DataFrame":
            raise InputError(f"{self.path} was started on a DataFrame. Give the same bars again to resume it.")
        return None if source == "sample" else source

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer for the length of the block, and refuse if another process already is."""
        with runs.sole_writer(self.path):
            if self.is_resumed:
                self._remove_links()
            yield

    def begin(self, settings: Settings, bars: Source, panel: Panel, **facts: Any) -> None:
        """Start a new run in the folder: delete any earlier run's files, and write config.toml and manifest.json.

        The manifest records the library versions, the source of `bars`, a hash of `panel` (the data read from `bars`),
        and any further entries given as `facts`.
        """
        self._check_vacant()  # again, now that no other process can get in between
        self._remove_export()
        libraries = {name: importlib.metadata.version(name) for name in RECORDED_LIBRARIES}
        holdout = locked_holdout(bars)
        self.manifest = {
            **({"command": self.command} if self._is_study else {}),
            **facts,
            **({"holdout": holdout} if holdout else {}),
            "data": {
                "source": describe_source(bars),
                "sha256": panel.digest,
                "rows": len(panel),
                "symbols": panel.symbols,
            },
            "versions": {"tradesim": tradesim.__version__, "python": platform.python_version(), **libraries},
        }
        self.record(status="starting")  # until the old files are gone, nothing may resume with them
        self._remove_old_files()
        write_bytes(self.path / runs.CONFIG, settings.toml().encode())
        self.record(status="running" if self._is_study else "training", config_sha256=_fingerprint(settings.plain()))

    def provenance(self, settings: MarketSettings, panel: Panel) -> Provenance:
        """Return the description of what produces this folder's result, once the work has begun."""
        parent = self.path / runs.PARENT
        inherited = read_policy(parent).settings if parent.exists() else None
        # On the command line, a study's strategy is given as its policy.
        fit = getattr(getattr(settings, "fit", None), "value", None)
        policy = (command_line_name(fit) if isinstance(fit, Strategy) else None) or ""
        provenance = Provenance.of(
            self.command, self.manifest["data"]["source"], panel, settings, policy, None, inherited
        )
        if policy:
            del provenance.settings["fit"]
        return provenance

    def record(self, **entries: Any) -> None:
        """Add or replace these entries in the folder's manifest.json, which describes the run, and save the file."""
        self.manifest |= entries
        runs.write_manifest(self.path, self.manifest)

    def finish(self, result: dict[str, Any]) -> None:
        """Mark the run as finished in its manifest.json, and store its result there."""
        self.record(status="finished", result=result)

    def _has_manifest(self) -> bool:
        return (self.path / runs.MANIFEST).exists()

    def _read_config(self) -> dict[str, Any]:
        """Return the run's settings from its config.toml. Raise `InputError` if they were edited after it began."""
        path = self.path / runs.CONFIG
        config = read_toml(path)
        if _fingerprint(config) != self.manifest.get("config_sha256"):
            raise InputError(f"{path} has changed since the work began. Put it back, or {self.how_to_restart}.")
        return config

    def _check_command(self, stored_command: str) -> None:
        """Raise `InputError` if another command wrote this folder, unless a walk-forward or a sweep is overwriting it.

        Those two delete every command's files, whereas `train` deletes only a training run's.
        """
        if stored_command == self.command or (self._is_study and self._may_replace):
            return
        wanted, found = ("training run" if name == TRAIN else name for name in (self.command, stored_command))
        raise InputError(f"{self.path} holds no {wanted}, but a {found}. Choose another --out.")

    def _check_vacant(self) -> None:
        """Raise `InputError` if starting here would replace the user's own files, or a run without --overwrite."""
        check_is_not_a_file(self.path, "--out")
        # Reading it refuses another program's manifest, which does not make its folder ours to clear.
        stored = runs.read_manifest(self.path) if self._has_manifest() else {}
        if stored and not self._may_replace:
            raise InputError(
                f"{self.path} already holds a run. Choose another --out, go on with it with --resume, "
                "or replace it with --overwrite."
            )
        if not stored and (name := self._first_present(runs.RUN_FILES)):
            raise InputError(
                f"{self.path} is not a run folder, and a run would replace its {name}. Choose another --out."
            )
        if self._is_study and "command" not in stored and (name := self._first_present(runs.STUDY_FILES)):
            raise InputError(f"A {self.command} would replace {self.path / name}. Choose another --out.")

    def _first_present(self, names: Iterable[str]) -> str | None:
        """Return the first of these names that is in the folder, if any is."""
        return next((name for name in names if (self.path / name).exists()), None)

    def _remove_export(self) -> None:
        """Delete policy.onnx, but only if the manifest shows that the previous run, and not the user, wrote it."""
        if self._has_manifest() and "onnx" in runs.read_manifest(self.path).get("result", {}):
            (self.path / runs.ONNX).unlink(missing_ok=True)

    def _remove_links(self) -> None:
        """Delete the test and TensorBoard subfolders if they are symbolic links, leaving the links' targets alone."""
        remove_link(self.path / runs.TEST)
        remove_link(self.path / runs.TENSORBOARD)

    def _remove_old_files(self) -> None:
        """Delete the files that an earlier run wrote here, except manifest.json. The user's files are kept."""
        self._remove_links()
        paths = list((self.path / runs.TENSORBOARD).glob("events.out.tfevents.*"))
        paths += [self.path / runs.TEST / name for name in (*runs.BACKTEST, *runs.RISK)]
        paths += [self.path / name for name in runs.RUN_FILES if name != runs.MANIFEST]
        if self._is_study:
            remove_link(self.path / runs.POLICIES)
            paths += (self.path / runs.POLICIES).glob("*-*-seed-*.safetensors")
            paths += [self.path / name for name in runs.STUDY_FILES]
        for path in paths:
            if path.is_dir() and not path.is_symlink():
                with suppress(OSError):  # it holds files of the user's
                    path.rmdir()
            else:
                path.unlink(missing_ok=True)


def _fingerprint(config: dict[str, Any]) -> str:
    """Return a SHA-256 hash of a run's settings, leaving out those that may change on resuming, such as `device`."""
    fixed = {name: value for name, value in config.items() if name not in FREE_ON_RESUME}
    return hashlib.sha256(json.dumps(fixed, sort_keys=True, default=str).encode()).hexdigest()
