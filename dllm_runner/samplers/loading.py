"""From the `sampler` option to a function, with the source that identifies it."""

import inspect
import shlex
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import xxhash

from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.errors import UserError, did_you_mean, explain
from dllm_runner.patching import patched
from dllm_runner.samplers.imports import local_sources
from dllm_runner.samplers.step import Declaration
from dllm_runner.user_functions import FUNCTIONS, PREFIX, UNTRUSTED, unwrapped

COPIES = "sampler/" + "[0-9a-f]" * 16  # In a run folder, by digest.
_SHIPPED = Path(__file__).with_name("shipped")
_by_digest: dict[str, "Sampler"] = {}  # So that an edit in the middle of a run does not reach it.


@dataclass(frozen=True)
class Sampler:
    name: str
    function: Callable[..., Any]
    digest: str | None = None  # None for a shipped one, whose corrections raise the algorithm's version instead.
    sources: dict[str, bytes] = field(default_factory=dict)  # By path within its folder.
    folder: Path = Path()

    @property
    def declared(self) -> Declaration:
        return getattr(self.function, "declaration", None) or getattr(
            unwrapped(self.function), "declaration", Declaration()
        )

    @property
    def copy_folder(self) -> Path:
        return Path("sampler", str(self.digest))

    @property
    def files(self) -> set[str]:
        """As tracebacks name them."""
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
            advice = "".join(did_you_mean(name, parameters) for name in given if name not in parameters)
            raise UserError(
                f"The sampler {self.name} does not fit sampler_args: {error}.{advice} "
                f"After the step or the canvas, it takes {', '.join(parameters) or 'no arguments'}."
            ) from None
        bound.apply_defaults()
        if self.declared.check:
            self.declared.check(sampling, **dict(list(bound.arguments.items())[1:]))


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("[a-z]*.py"))


def sampler_name(value: str) -> str:
    """The option's value without its folder, which may differ between two runs of one sampler."""
    return value.partition("#")[0] if value.startswith(PREFIX) else Path(value).name


def load_sampler(value: str) -> Sampler:
    """`value` is a shipped name, FILE.py:NAME, or a function's name. It is read as it stands now."""
    if value in shipped_names():
        return Sampler(value, getattr(import_module(f"{__package__}.shipped.{value}"), value))
    file, _, name = value.rpartition(":")
    if value in FUNCTIONS:
        sampler = _from_function(value)
    elif value.startswith(PREFIX):
        raise UserError(f"The sampler {name} was a function in another program. Give it again, or as FILE.py:NAME.")
    elif value.startswith(UNTRUSTED):
        raise UserError(
            "The recipe's sampler is Python code, which would run with all your rights. If you trust it, pass "
            f"--sampler {shlex.quote(value.removeprefix(UNTRUSTED))}"
        )
    elif file.endswith(".py"):
        sampler = _from_file(Path(file).expanduser().resolve(), name)
    else:
        raise UserError(
            f"There is no sampler {value!r}.{did_you_mean(value, shipped_names())} "
            "Name one that `dllm-eval samplers` lists, or your own as FILE.py:NAME."
        )
    _by_digest[str(sampler.digest)] = sampler
    return sampler


def recall_sampler(value: str, digest: str | None) -> Sampler:
    """The sampler that a request was made with."""
    sampler = _by_digest.get(str(digest)) or load_sampler(value)
    if sampler.digest != digest:
        raise UserError(
            f"The sampler {value} is not the one that the run began with. Give every machine the same file."
        )
    return sampler


def pack_function(value: str | None) -> bytes:
    """A sampler that was given as a function, for the processes that this one starts."""
    samplers = {key: item for key, item in _by_digest.items() if item.function is FUNCTIONS.get(str(value))}
    module = inspect.getmodule(unwrapped(FUNCTIONS[str(value)])) if samplers else None
    with ExitStack() as stack:
        if module:  # They may be unable to import it.
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(samplers)


def unpack_function(packed: bytes) -> None:
    _by_digest.update(cloudpickle.loads(packed))


def _from_file(path: Path, name: str) -> Sampler:
    if not path.is_file():
        raise UserError(f"The sampler's file {path} does not exist. Check the path.")
    try:
        sources = local_sources(path, path.parent)
        module = _execute(path, tuple(sorted(sources.items())))
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UserError(f"The sampler's file {path}{line}, does not load. {explain(error)}") from error
    functions = [key for key, value in vars(module).items() if callable(value)]
    if name not in functions:
        raise UserError(f"{path} has no function {name!r}.{did_you_mean(name, functions)}")
    return Sampler(f"{path.name}:{name}", getattr(module, name), _digest(name, sources), sources, path.parent)


@cache
def _execute(path: Path, sources: tuple[tuple[str, bytes], ...]) -> ModuleType:
    """Once for each state of the sources. Python's own import would keep the first, and leave __pycache__ behind."""
    module = ModuleType(f"sampler_{_digest(str(path), dict(sources))}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    for file in dict(sources).keys() - {path.name}:
        sys.modules.pop(".".join(Path(file).with_suffix("").parts).removesuffix(".__init__"), None)
        if sys.path[0] != str(path.parent):
            sys.path.insert(0, str(path.parent))
    with patched(sys, dont_write_bytecode=True):
        exec(compile(dict(sources)[path.name], path, "exec"), vars(module))
    return module


def _from_function(value: str) -> Sampler:
    from datasets.fingerprint import Hasher  # It follows a function into its closure and its globals.

    function, name = FUNCTIONS[value], sampler_name(value)
    code, sources, folder = unwrapped(function), {}, Path()
    if (file := getattr(inspect.getmodule(code), "__file__", None)) and Path(file).is_file():
        folder = Path(file).parent
        while (folder / "__init__.py").is_file():
            folder = folder.parent
        sources = local_sources(Path(file), folder)
    elif inspect.isfunction(code) and inspect.getsourcefile(code):  # A notebook's cell.
        sources = {f"{code.__name__}.py": inspect.getsource(code).encode()}
    # The hash covers a function of the main script whole, so the rest of that script is free to change.
    imported = {
        key: text for key, text in sources.items() if code.__module__ != "__main__" or folder / key != Path(file or "")
    }
    try:
        values = Hasher.hash([function, inspect.getclosurevars(code).globals if inspect.isfunction(code) else None])
    except Exception as error:
        raise UserError(
            f"The sampler {name} holds something that cannot be fingerprinted ({explain(error)}). "
            "Put it in a file of its own, and name it as FILE.py:NAME."
        ) from error
    return Sampler(name, function, _digest(values, imported), sources, folder)


def _digest(name: str, sources: dict[str, bytes]) -> str:
    return xxhash.xxh3_64_hexdigest(repr([name, sorted(sources.items())]).encode())
