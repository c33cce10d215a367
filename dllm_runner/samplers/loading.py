"""Loads the function that the `sampler` option names, with the source files and the digest that identify it."""

import inspect
import shlex
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import xxhash

from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.errors import OtherRunError, UserError, did_you_mean, explain
from dllm_runner.options.user_functions import FUNCTIONS, PREFIX, UNTRUSTED, unwrapped
from dllm_runner.results.journal import START_AFRESH
from dllm_runner.samplers.files_read import FilesRead
from dllm_runner.samplers.functions import dependencies
from dllm_runner.samplers.imports import OwnModules, imported_sources
from dllm_runner.samplers.step import Declaration
from dllm_runner.wording import advice, flag

_SHIPPED = Path(__file__).with_name("shipped")
# The loaded samplers, keyed by the option's value and the digest. Editing a file during a run then has no effect on it.
_in_use: dict[tuple[str, str | None], "Sampler"] = {}
_executed: dict[Path, "_ExecutedFile"] = {}
_read_by_function: dict[str, FilesRead] = {}  # A function may keep what it read in an earlier run.


@dataclass(frozen=True)
class Sampler:
    name: str
    function: Callable[..., Any]
    digest: str | None = None  # None for a shipped sampler. A correction to one raises the algorithm's version instead.
    sources: dict[str, bytes] = field(default_factory=dict)  # Keyed by the path relative to `folder`.
    folder: Path = Path()
    files_read: FilesRead | None = None
    own_modules: OwnModules | None = None  # None for a function, which shares its program's modules.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Use this around every call of the sampler's code."""
        with (
            self.own_modules.in_place() if self.own_modules else nullcontext(),
            self.files_read.watching() if self.files_read else nullcontext(),
        ):
            yield

    def file_digests(self) -> dict[str, str] | None:
        """The digests of the files that it has read so far.

        Each answer stores them, as few are known before the run.
        """
        return dict(self.files_read.digests) if self.files_read and self.files_read.digests else None

    def refuse_changed_files(self, saved: Iterable[Mapping[str, str] | None], folder: Path) -> None:
        """Refuses to resume if a file that the sampler read has changed. `saved` has each answer's `file_digests`."""
        for digests in {tuple(digests.items()) for digests in saved if digests}:
            if changed := FilesRead(self.folder).changed(dict(digests)):
                raise OtherRunError(
                    f"{folder} holds answers for which the sampler {self.name} read {changed[0]}, and that file has "
                    f"changed or is gone. {START_AFRESH}"
                )

    @property
    def declared(self) -> Declaration:
        return getattr(self.function, "declaration", None) or getattr(
            unwrapped(self.function), "declaration", Declaration()
        )

    @property
    def is_generator(self) -> bool:
        return inspect.isgeneratorfunction(self.function)

    @property
    def copy_folder(self) -> Path:
        return Path("sampler", str(self.digest))

    @property
    def files(self) -> set[str]:
        """The paths of its source files, as a traceback shows them."""
        code = getattr(unwrapped(self.function), "__code__", None)
        return {str(self.folder / name) for name in self.sources} | ({code.co_filename} if code else set())

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.function).parameters.items())[1:])

    def check(self, sampling: Sampling) -> None:
        given, parameters = sampling.sampler_args or {}, self.parameters
        try:
            bound = inspect.signature(self.function).bind(None, **given)
        except TypeError as error:
            nearest = "".join(did_you_mean(name, parameters) for name in given if name not in parameters)
            raise UserError(
                f"The sampler {self.name} does not fit sampler_args: {error}.{nearest} "
                f"After the step or the canvas, it takes {', '.join(parameters) or 'no arguments'}."
            ) from None
        bound.apply_defaults()
        if (self.declared.cache or self.declared.group) and not self.is_generator:
            raise UserError(
                f"The sampler {self.name} declares a cache or a group, which a function of one step cannot use. "
                "Write it as a generator that takes the canvas."
            )
        if self.declared.check:
            with self.running():
                self.declared.check(sampling, **dict(list(bound.arguments.items())[1:]))


@cache
def shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("[a-z]*.py"))


def sampler_name(value: str) -> str:
    """The option's value without its folder, which may differ between two runs of one sampler."""
    return value.partition("#")[0] if value.startswith(PREFIX) else Path(value).name


def load_sampler(value: str) -> Sampler:
    """`value` is a shipped sampler's name, FILE.py:NAME, or a registered function's name.

    An edited file is reloaded.
    """
    if value in shipped_names():
        return Sampler(value, getattr(import_module(f"{__package__}.shipped.{value}"), value))
    file, _, name = value.rpartition(":")
    if value in FUNCTIONS:
        sampler = _from_function(value)
    elif value.startswith(PREFIX):
        raise UserError(f"The sampler {name} was a function in another program. Give it again, or as FILE.py:NAME.")
    elif value.startswith(UNTRUSTED):
        raise UserError(
            "The recipe's sampler is Python code, which would run with all your rights. If you trust it, "
            + flag("sampler", shlex.quote(value.removeprefix(UNTRUSTED)), verb="pass")
        )
    elif file.endswith(".py"):
        sampler = load_from_file(Path(file).expanduser().resolve(), name)
    else:
        raise UserError(
            f"There is no sampler {value!r}.{did_you_mean(value, shipped_names())} "
            f"Name {advice('one that `dllm-eval samplers` lists', app='a shipped one')}, or your own as FILE.py:NAME."
        )
    _in_use[value, sampler.digest] = sampler
    return sampler


def recall_sampler(value: str, digest: str | None) -> Sampler:
    """The sampler with this digest, which is the one that a request was made with."""
    if (value, digest) in _in_use:
        return _in_use[value, digest]
    # A replica may have been sent a copy. The original comes first, since the files that it reads lie beside it.
    copies = [sampler for sampler in _in_use.values() if sampler.digest == digest]
    with suppress(UserError) if copies else nullcontext():
        if (sampler := load_sampler(value)).digest == digest:
            return sampler
    if not copies:
        raise UserError(
            f"The sampler {value} is not the one that the run began with. Give every machine the same file, with the "
            "modules that it imports and the files that it reads."
        )
    return _in_use.setdefault((value, digest), copies[-1])


def pack_function(value: str | None) -> bytes:
    """Pickles a sampler that was given as a function, so that the processes which this one starts can use it."""
    samplers = {key: item for key, item in _in_use.items() if item.function is FUNCTIONS.get(str(value))}
    module = inspect.getmodule(unwrapped(FUNCTIONS[str(value)])) if samplers else None
    with ExitStack() as stack:
        if module:  # Those processes may be unable to import the module.
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(samplers)


def unpack_function(packed: bytes) -> None:
    _in_use.update(cloudpickle.loads(packed))


class _ExecutedFile(NamedTuple):
    module: ModuleType
    sources: dict[Path, bytes]
    data_digests: list[str]  # The digests of the files that it read while it was executed.
    files_read: FilesRead
    own_modules: OwnModules

    def is_current(self) -> bool:
        same_code = all(file.is_file() and file.read_bytes() == source for file, source in self.sources.items())
        return same_code and not self.files_read.changed(self.files_read.digests)


def load_from_file(path: Path, name: str, role: str = "sampler", kind: str = "function") -> Sampler:
    """Runs a user's file, and takes one callable from it. `role` and `kind` say in messages what is sought."""
    if not path.is_file():
        raise UserError(f"The {role}'s file {path} does not exist. Check the path.")
    try:
        if path not in _executed or not _executed[path].is_current():
            _executed[path] = _execute(path)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UserError(f"The {role}'s file {path}{line}, does not load. {explain(error)}") from error
    module, sources, data_digests, files_read, own_modules = _executed[path]
    functions = [key for key, value in vars(module).items() if callable(value)]
    if name not in functions:
        raise UserError(f"{path} has no {kind} {name!r}.{did_you_mean(name, functions)}")
    digest = _digest(name, sources, path.parent, data_digests)
    function, beside = getattr(module, name), _within(path.parent, sources)
    return Sampler(f"{path.name}:{name}", function, digest, beside, path.parent, files_read, own_modules)


def _execute(path: Path) -> _ExecutedFile:
    """Runs the file as a new module. A normal import would keep the first version of the file, even after an edit."""
    sources = imported_sources([path], path.parent)
    module = ModuleType(f"sampler_{_digest(str(path), sources, path.parent)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    files_read, own_modules = FilesRead(path.parent), OwnModules(path.parent, sources.keys() - {path})
    with own_modules.in_place():
        with files_read.watching():
            exec(compile(sources[path], path, "exec"), vars(module))
        sources = imported_sources([path], path.parent) | sources  # It may have added folders to Python's path.
    # Every replica must compute the same digest, so two kinds of file are left out of it. Which modules are read
    # depends on what the program had imported, and which hidden folders are read depends on libraries' caches. Those
    # files are still recorded with each answer.
    data_digests = [
        digest
        for name, digest in files_read.digests.items()
        if not name.endswith(".py")
        and not any(part.startswith(".") for part in Path(name).parent.parts if part != "..")
    ]
    return _ExecutedFile(module, sources, data_digests, files_read, own_modules)


def _from_function(value: str) -> Sampler:
    from datasets.fingerprint import Hasher  # It follows a function into its closure and its globals.

    function, name = FUNCTIONS[value], sampler_name(value)
    code = unwrapped(function)
    file = Path(getattr(inspect.getmodule(code), "__file__", None) or "")  # No file in a notebook or on standard input.
    folder = file.parent.absolute()
    while file.is_file() and (folder / "__init__.py").is_file():
        folder = folder.parent
    modules, data = dependencies(code, folder)
    sources = imported_sources([*modules, file.absolute()] if file.is_file() else modules, folder)
    if not file.is_file():
        with suppress(OSError, TypeError):  # A notebook keeps a function's source. The hash does not need it.
            sources.setdefault(folder / f"{code.__name__}.py", inspect.getsource(code).encode())
    kept = _within(folder, sources)
    if code.__module__ == "__main__":  # The hash covers the function, so the rest of the script is free to change.
        sources.pop(file.absolute(), None)
    try:
        values = Hasher.hash([function, inspect.getclosurevars(code).globals if inspect.isfunction(code) else None])
        digest = _digest(values, sources, folder, map(Hasher.hash, data))
    except Exception as error:
        raise UserError(
            f"The sampler {name} holds something that cannot be fingerprinted ({explain(error)}). "
            "Put it in a file of its own, and name it as FILE.py:NAME."
        ) from error
    return Sampler(name, function, digest, kept, folder, _read_by_function.setdefault(value, FilesRead(folder)))


def _within(folder: Path, sources: dict[Path, bytes]) -> dict[str, bytes]:
    return {file.relative_to(folder).as_posix(): text for file, text in sources.items() if file.is_relative_to(folder)}


def _digest(name: str, sources: dict[Path, bytes], folder: Path, data_digests: Iterable[str] = ()) -> str:
    """A digest of the sources and data. It includes no folder's name, so a copy of a sampler has the same digest."""
    elsewhere = sorted(text for file, text in sources.items() if not file.is_relative_to(folder))
    parts = [name, sorted(_within(folder, sources).items()), *elsewhere, *data_digests]
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())
