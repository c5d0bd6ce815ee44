"""Reads the deployment that some files and folders launch."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from costmodel.errors import InputError
from costmodel.specs import Gpu
from moeplan.files.syntax import yaml_documents
from moeplan.launch.reading import programs, unknown
from moeplan.launch.reading.compose import read_compose
from moeplan.launch.reading.fleet import pools_of
from moeplan.launch.reading.manifests import add_config_maps, read_manifests, table, tables
from moeplan.launch.reading.routers import listed_by, listed_in
from moeplan.launch.reading.running import Running
from moeplan.launch.reading.servers import server_of
from moeplan.launch.reading.shell import Shell
from moeplan.launch.reading.sources import Command, Context, Source, Sources, is_file
from moeplan.launch.reading.values import values_in

SCRIPTS = {".sh", ".bash", ".sbatch", ".slurm", ".service"}
YAML = {".yaml", ".yml"}
MAX_FILES = 2000  # in a folder
MAX_BYTES = 2**22  # the size from which a file in a folder is passed over


def read_running(paths: Sequence[Path], variables: Mapping[str, str], gpu: Gpu) -> Running:
    """The deployment that the files launch. `variables` stand for the environment in which they are started."""
    try:
        return _Reader(variables).read(paths, gpu)
    except RecursionError:
        raise InputError("the launch files are nested too deeply to follow. Give the launch commands alone.") from None


class _Reader:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self.sources = Sources(variables)
        self.documents: dict[Path, list[Any]] = {}
        self.started: dict[Path, list[Command]] = {}  # by the file that they were reached from

    def read(self, paths: Sequence[Path], gpu: Gpu) -> Running:
        sources = self.sources
        named = [path for path in paths if not path.is_dir()]
        trees = [list(_folders(path)) for path in paths if path.is_dir()]
        in_folders = [file for tree in trees for _, files in tree for file in files]
        sources.files = named + in_folders
        for path in reversed(sources.files):  # of two ConfigMaps with one name, the first counts
            self._load(path, is_named=path in named)
        self._start(named)
        for tree in trees:
            self._start_tree(tree)

        commands = self._commands()
        routers = [listed_by(command, sources) for command in commands if command.program == "router"]
        servers = [server_of(command, sources, gpu) for command in commands if command.program != "router"]
        for path in self.started:
            if path.resolve() not in sources.used:
                routers += map(listed_in, tables(self.documents.get(path)))
        if servers:
            self._note_unused(named)
        else:
            servers = [server_of(command, sources, gpu) for command in self._bare_settings()]
        pools = pools_of(servers, routers, gpu) if servers else []
        if len({pool.settings.phase for pool in pools}) < len(pools):
            sources.notes.append("Servers of one role differ, and were taken to run together. Give only those in use.")
        notes = list(dict.fromkeys(map(unknown.shown, sources.notes)))
        if not pools:
            raise InputError(
                f"found no SGLang, vLLM or TensorRT-LLM server in {', '.join(map(str, paths))}. Give the script, "
                "Compose file or manifest that starts one. " + " ".join(notes)
            )
        unread = [flag for server in servers for flag in server.unread_flags()]
        return Running(pools, list(dict.fromkeys(map(unknown.shown, unread))), notes)

    def _note_unused(self, paths: list[Path]) -> None:
        for path in paths:
            is_manifest = any("kind" in document for document in tables(self.documents.get(path)))
            if not (self.started.get(path) or is_manifest or path.resolve() in self.sources.used):
                self.sources.notes.append(f"{path} starts no server, and no command reads it.")

    def _load(self, path: Path, is_named: bool) -> None:
        """Loads a file's YAML. One that is only in a folder may be anything, so a fault in it is a note."""
        try:
            if is_named or path.suffix in YAML:
                source = self.sources.read(path)
                if _is_yaml(source):
                    self.documents[path] = yaml_documents(source.text, path)
                    add_config_maps(self.sources, self.documents[path], path)
        except InputError as error:
            if is_named:
                raise
            self.sources.notes.append(f"Skipped: {error}")

    def _start_tree(self, tree: list[tuple[Path, list[Path]]]) -> None:
        """Starts each folder's files. One that starts servers hides its subfolders, which hold other versions."""
        served: list[Path] = []
        for folder, files in tree:
            if not any(folder.is_relative_to(parent) for parent in served):
                self._start([path for path in files if path in self.documents or self._is_script(path)])
                if any(command.program != "router" for path in files for command in self.started.get(path, ())):
                    served.append(folder)
            elif folder.name != "trial" and any(
                path.resolve() not in self.sources.used and self._mentions_server(path) for path in files
            ):
                self.sources.notes.append(f"{folder} was not read, since a folder above it starts servers.")

    def _mentions_server(self, path: Path) -> bool:
        with suppress(InputError):
            return path.suffix != ".md" and programs.MENTION.search(self.sources.read(path).text) is not None
        return False

    def _is_script(self, path: Path) -> bool:
        if path.suffix in SCRIPTS:
            return path.stat().st_size > 1
        return path.suffix in ("", ".txt") and not path.name.endswith("file") and self._mentions_server(path)

    def _start(self, paths: list[Path]) -> None:
        sources = self.sources
        for path in paths:
            if any(path.resolve() == started.resolve() for started in self.started):
                continue
            if path in self.documents:
                for document in tables(self.documents[path]):
                    if table(document, "services") and "kind" not in document:
                        read_compose(sources, document, path)
                read_manifests(sources, self.documents[path], path)
            else:
                shell = Shell(sources, Context(str(path), path.parent), sources.variables)
                with shell.subshell():
                    shell.run_file(sources.read(path))
            while sources.applied:
                manifest = sources.applied.pop()
                documents = yaml_documents(manifest.text, manifest.path)
                add_config_maps(sources, documents, path)
                read_manifests(sources, documents, path)
            self.started[path] = sources.commands
            sources.commands = []

    def _commands(self) -> list[Command]:
        """All commands. A file that another starts counts only there, and what two start through a third, once."""
        entries = [path for path in self.started if path.resolve() not in self.sources.used] or list(self.started)
        commands: dict[object, list[Command]] = {}
        for path in entries:
            in_file: dict[object, list[Command]] = {}
            for command in self.started[path]:
                key = command.context.where, command.words, command.env.get("CUDA_VISIBLE_DEVICES")
                in_file.setdefault(key, []).append(command)
            commands |= {key: same for key, same in in_file.items() if len(same) > len(commands.get(key, ()))}
        return [command for same in commands.values() for command in same]

    def _bare_settings(self) -> list[Command]:
        return [
            command
            for path in self.started
            for document in tables(self.documents.get(path))
            if "kind" not in document and not table(document, "services")
            for command in values_in(self.sources, document, self.sources.read(path))
        ]


def _folders(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder with its files, before its subfolders."""
    count = 0
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(name for name in inner if not re.match(r"\.|venv$|node_modules$|__pycache__$", name))
        count += len(names)
        if count > MAX_FILES:
            raise InputError(f"{root} holds over {MAX_FILES:,} files. Name the launch files, or their own folder.")
        paths = [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
        yield Path(folder), [path for path in paths if is_file(path) and path.stat().st_size < MAX_BYTES]


def _is_yaml(source: Source) -> bool:
    first = re.sub(r"\A(\s*#.*)*\s*", "", source.text)
    return source.path.suffix in {*YAML, ".json"} or bool(re.match(r"---|[\w-]+:( |\n)|\{\s*\"", first))
