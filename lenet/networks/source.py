"""Finding the network in a user's Python file: a class, a function that builds one, or an instance."""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import cache, partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from torch import nn

from lenet import scripts
from lenet.errors import UserError
from lenet.logs import logger
from lenet.networks.introspection import copy_network
from lenet.networks.slicing import Definition, Import, SourceFile, list_bound_names
from lenet.networks.validation import wrap_network_errors
from lenet.text import format_list

CLASS_COUNT_PARAMETER = re.compile(r"((n|nb|num|number_of)_?)?class(es)?(_num|_count)?|num_outputs")
MAX_PACKAGE_DEPTH = 3  # directories above a network file that its imports may start from
NETWORK_SOURCES = {"Sequential", "models", "timm", "hub"}


def get_parameters(function: Callable) -> Mapping[str, inspect.Parameter]:
    """From Python 3.14, `signature` evaluates annotations, which may name TYPE_CHECKING imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING).parameters
    return inspect.signature(function).parameters


def list_required_arguments(function: Callable) -> list[str]:
    """Return the parameters without a default, other than `channels` and the class count."""
    return [
        name
        for name, parameter in get_parameters(function).items()
        if parameter.default is parameter.empty and not str(parameter).startswith("*")
        if name != "channels" and not CLASS_COUNT_PARAMETER.fullmatch(name)
    ]


@cache
def load_definition(path: Path, content: bytes, name: str) -> tuple[Any, list[int]]:
    """Return the value of `name`, and the skipped lines. `content` is the cache key for edits."""
    source = SourceFile(path)
    statements = source.select_statements(name)
    skipped = [
        node.lineno
        for node in source.statements
        if node not in statements and not isinstance(node, Definition | Import)
    ]
    directories = list(path.resolve().parents)[:MAX_PACKAGE_DEPTH]
    user_directories = [directory for directory in directories if not directory.name.endswith("-packages")]
    check_imports(statements, user_directories, {path.resolve()})
    if not skipped and path.resolve() == scripts.SCRIPT_DIRECTORY / "model.py":
        return getattr(scripts.import_script("model"), name, None), []
    # These stay on sys.path, for lazy imports and those inside functions.
    sys.path += [str(directory) for directory in directories if str(directory) not in sys.path]
    package_name = f"lenet_network_{abs(hash(directories[0]))}"
    for directory in reversed(directories):  # empty packages, for relative imports
        package = module_from_spec(ModuleSpec(package_name, None, is_package=True))
        package.__path__.append(str(directory))
        sys.modules.setdefault(package_name, package)
        package_name += "._"
    module = module_from_spec(ModuleSpec(f"{package_name}{name}", None))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with redirect_stdout(sys.stderr):  # standard output holds results only
        exec(compile(ast.Module(statements, []), path, "exec", dont_inherit=True), vars(module))
    return getattr(module, name, None), skipped


def check_imports(statements: list[ast.stmt], directories: list[Path], visited: set[Path]) -> None:
    """Raise UserError if importing one of the user's other files would have a side effect."""
    for node in (
        node for statement in statements for node in ast.walk(statement) if isinstance(node, Import)
    ):
        for alias in node.names:
            parts = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
            stems = [Path(root, *parts[:end]) for root in directories for end in range(1, len(parts) + 1)]
            paths = [
                path
                for stem in stems
                if stem not in directories
                for path in (Path(f"{stem}.py"), stem / "__init__.py")
            ]
            for path in (path for path in paths if path.is_file() and path not in visited):
                visited.add(path)
                source = SourceFile(path)
                if call := source.find_side_effect([*source.statements]):
                    advice = 'Put it under `if __name__ == "__main__":`.'
                    raise source.build_error(call, "importing this file would run this line", advice)
                check_imports(source.statements, [path.parent, *directories], visited)


def list_candidate_names(source: SourceFile) -> tuple[list[str], list[str]]:
    """Return the file's own names that look like networks, and those imported from model modules."""
    own: list[str] = []
    imported: list[str] = []
    for node in source.statements:
        words = {getattr(part, "id", getattr(part, "attr", "")) for part in ast.walk(node)}
        mentions_network = bool(words & {*NETWORK_SOURCES, *own, *imported})
        if isinstance(node, ast.ClassDef):
            has_forward = any(getattr(member, "name", "") == "forward" for member in node.body)
            if node.bases and (mentions_network or has_forward):
                own.append(node.name)
        elif isinstance(node, ast.FunctionDef):
            returns_value = any(isinstance(part, ast.Return) and part.value for part in ast.walk(node))
            if returns_value and mentions_network and not source.find_side_effect([*node.body]):
                own.append(node.name)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            callee_words = set(re.findall(r"\w+", ast.unparse(node.value.func)))
            if callee_words & {*NETWORK_SOURCES, *own, *imported} and not callee_words & {
                "parameters",
                "state_dict",
            }:
                own += list_bound_names(node)
        elif isinstance(node, ast.ImportFrom):
            is_local = node.level or (source.path.parent / f"{node.module}.py").exists()
            if is_local or re.search(r"\bmodels?\b", node.module or ""):
                imported += sorted(list_bound_names(node) - {"*"})
    return [name for name in dict.fromkeys(own) if not name.startswith("_")], imported


def find_networks(path: Path) -> tuple[list[str], list[UserError]]:
    """Return the names of the usable networks, or else of the nearest ones, and the errors of the others."""
    source = SourceFile(path)
    own, imported = list_candidate_names(source)
    values = {}
    errors = {}
    for name in ["LeNet"] if "LeNet" in own else own or imported:
        try:
            with wrap_network_errors(str(path)):
                values[name] = load_definition(path, path.read_bytes(), name)[0]
        except UserError as error:
            errors[name] = error
    if not any(map(is_network, values.values())) and not errors:
        values |= {name: load_definition(path, path.read_bytes(), name)[0] for name in imported}
    classes = [name for name, value in values.items() if isinstance(value, type) and is_network(value)]
    functions = [name for name, value in values.items() if inspect.isfunction(value)]
    buildable = [name for name in (*classes, *functions) if not list_required_arguments(values[name])]
    instances = [name for name, value in values.items() if isinstance(value, nn.Module) and is_network(value)]
    names = buildable + [name for name in instances if type(values[name]).__name__ not in buildable]
    if len(classes) == 1 and classes[0] in buildable and takes_class_count(values[classes[0]]):
        names = classes
    # A script's instance often depends on its training, which does not matter if there is an alternative.
    relevant_errors = [error for name, error in errors.items() if name in source.definitions or not names]
    return names or ([] if errors else classes), relevant_errors


def is_network(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return any(True for _ in value.parameters())
    return issubclass(value, nn.Module) if isinstance(value, type) else inspect.isfunction(value)


def takes_class_count(function: Callable) -> bool:
    return any(map(CLASS_COUNT_PARAMETER.fullmatch, get_parameters(function)))


def load_constructor(path: Path, name: str | None) -> Callable[..., nn.Module]:
    names, errors = ([name], []) if name else find_networks(path)
    if errors and not names:
        raise errors[0]
    value, skipped_lines = None, list[int]()
    if len(names) == 1 and not errors:
        value, skipped_lines = load_definition(path, path.read_bytes(), names[0])
    if not callable(value):
        choices = format_list(find_networks(path)[0], 20) or "none"
        raise UserError(
            f"{path} has no network {name}." if name else f"which network in {path}?",
            f"Its networks are: {choices}. Choose one with --model {path}:NAME.",
            *(f"Another cannot be loaded: {error}" for error in errors[:1]),
        )
    if skipped_lines:
        logger.info(
            f"Using {names[0]} from {path.name}, "
            f"without running the statements at lines {format_list(skipped_lines, 20)}."
        )
    if isinstance(value, nn.Module):
        return partial(lambda instance: copy_network(instance), value)
    if required := list_required_arguments(value):
        arguments = [f"{argument}=..." for argument in required] + [
            "num_classes=num_classes"
        ] * takes_class_count(value)
        raise UserError(
            f"{names[0]} in {path} needs a value for {format_list(required)}.",
            f"Give it a default, or add these lines and use --model {path}:network",
            "    def network(num_classes):",
            f"        return {names[0]}({', '.join(arguments)})",
        )
    return value
