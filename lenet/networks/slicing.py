"""Program slicing: selecting the top-level statements of a file that one definition depends on.

A tutorial's script trains and saves when it is imported. Running only a slice gives its network and nothing
else.
"""

import ast
import builtins
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from lenet.errors import UserError

# Calls that train, save, download, load data or parse arguments, by the last part of their names.
SIDE_EFFECTS = re.compile(
    r"backward|fit|zero_grad|save\w*|dump|to_csv|write\w*|export|remove_?dirs|rmtree|unlink|system|input|exit"
    r"|parse_(known_)?args|download\w*|urlopen|urlretrieve|load_dataset|DataLoader|ImageFolder|SummaryWriter"
)
Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that run when `node` does, which excludes the bodies of its functions."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "pretrained" and not node.orelse:
        return  # a constructor's optional download of its own weights
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, Function) and child in node.body):
            yield from walk_scope(child)


def get_root_name(node: ast.AST) -> str:
    """Return `net` for net.fc[0].parameters()."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")


def list_bound_names(node: ast.AST) -> set[str]:
    if isinstance(node, Definition):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return {node.id}
    children = () if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node)
    return set().union(*map(list_bound_names, children))


@cache
def list_free_names(node: ast.AST) -> set[str]:
    """Return the names that `node` reads from the enclosing scope, or may."""
    if isinstance(node, ast.Name):
        return {node.id}
    names = set().union(*map(list_free_names, ast.iter_child_nodes(node)))
    if isinstance(node, Function):
        names -= {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        names -= set().union(*map(list_bound_names, node.body))
        names |= list_free_names(node.args) | list_global_names(node)
    for generator in getattr(node, "generators", ()):
        names -= list_bound_names(generator.target)
    return names


def list_global_names(node: ast.AST) -> set[str]:
    return {name for child in ast.walk(node) if isinstance(child, ast.Global) for name in child.names}


class SourceFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.statements: list[ast.stmt] = []
        tree = ast.parse(path.read_bytes(), path)
        for node in tree.body:
            if isinstance(node, ast.If) and re.fullmatch(r"__name__ == '__main__'", ast.unparse(node.test)):
                self.statements += node.orelse
            elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                self.statements.append(node)
        self.functions = [node for node in ast.walk(tree) if isinstance(node, Function)]
        self.definitions = {node.name: node for node in self.statements if isinstance(node, Definition)}
        self.imported_names = {
            name for node in self.statements if isinstance(node, Import) for name in list_bound_names(node)
        }

    def walk_calls(self, nodes: list[ast.AST]) -> Iterator[ast.AST]:
        """Yield the nodes that running `nodes` can reach, through this file's functions and constructors."""
        pending = list(nodes)
        visited = set()
        while pending:
            for node in walk_scope(pending.pop()):
                yield node
                if isinstance(node, ast.Call):
                    callees = [callee for callee in self.find_callees(node.func) if callee not in visited]
                    visited.update(callees)
                    pending += [statement for callee in callees for statement in callee.body]

    def find_callees(self, target: ast.expr) -> list[Function]:
        if isinstance(target, ast.Attribute):  # any method of that name, but not one of a library's functions
            is_local = get_root_name(target) not in {*self.imported_names, "super"}
            return [
                node
                for node in self.functions
                if is_local and node.name == target.attr and node not in self.statements
            ]
        definition = self.definitions.get(getattr(target, "id", ""))
        if isinstance(definition, ast.ClassDef):
            return [
                node for node in definition.body if isinstance(node, Function) and node.name == "__init__"
            ]
        return [definition] if definition else []

    def find_side_effect(self, nodes: list[ast.AST]) -> ast.Call | None:
        for node in self.walk_calls(nodes):
            if isinstance(node, ast.Call):
                name = getattr(node.func, "attr", getattr(node.func, "id", ""))
                is_dataset = re.search(r"\bdatasets\.", ast.unparse(node.func)) or any(
                    k.arg == "download" for k in node.keywords
                )
                opens_for_writing = name == "open" and re.search(r"'[wax][bt+]*'", ast.unparse(node))
                if SIDE_EFFECTS.fullmatch(name) or is_dataset or opens_for_writing:
                    return node
        return None

    def list_modified_names(self, statement: ast.stmt) -> tuple[set[str], set[str]]:
        """Return the names that `statement` assigns to, and those that its calls and loops may mutate."""
        assigned = list_bound_names(statement)
        mutated = set()
        for node in self.walk_calls([statement]):
            if isinstance(node, ast.Global):
                assigned.update(node.names)
            elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                mutated.add(get_root_name(node))
        for node in () if isinstance(statement, Definition) else walk_scope(statement):
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                assigned.add(get_root_name(node))
            elif isinstance(node, ast.For):
                mutated.add(get_root_name(node.iter))
            elif (
                isinstance(node, ast.Expr)
                and isinstance(node.value, ast.Call)
                and get_root_name(node.value) != "print"
            ):
                mutated.update(map(get_root_name, (node.value, *node.value.args)))
        return assigned, mutated - self.imported_names - self.definitions.keys()

    def select_statements(self, name: str) -> list[ast.stmt]:
        """Return the slice for `name`. Raise UserError if that includes a side effect."""
        modified = {statement: self.list_modified_names(statement) for statement in self.statements}
        defined_names = set(dir(builtins)).union(*map(list_bound_names, self.statements))
        selected: list[ast.stmt] = []
        needed = {name}
        while True:
            added = [
                statement
                for statement, (assigned, mutated) in modified.items()
                if statement not in selected
                and (
                    assigned & needed
                    or ("*" in assigned and needed - defined_names)
                    or ((mutated & needed or is_setup(statement)) and not self.reaches_side_effect(statement))
                )
            ]
            if not added:
                break
            selected += added
            needed.update(*map(list_free_names, added))
        construction = ast.Call(ast.Name(name), [], [])
        if call := self.find_side_effect([*selected, construction]):
            raise self.build_error(
                call, f"{name} depends on this line", "Move it, or give the network constants instead."
            )
        return [statement for statement in self.statements if statement in selected]

    def reaches_side_effect(self, statement: ast.stmt) -> bool:
        """Return whether `statement`, or the assignment of any name that it reads, has a side effect."""
        nodes: list[ast.AST] = [statement]
        for node in nodes:  # which grows
            names = list_free_names(node)
            nodes += [
                other for other in self.statements if other not in nodes and list_bound_names(other) & names
            ]
        return self.find_side_effect(nodes) is not None

    def build_error(self, call: ast.Call, cause: str, advice: str) -> UserError:
        return UserError(
            f"{self.path}, line {call.lineno}: {cause}, which trains, saves, loads data or parses arguments, "
            f"and so is never run. {advice}",
            f"    {ast.unparse(call)[:100]}",
        )


def is_setup(statement: ast.stmt) -> bool:
    """Return whether `statement` sets process-wide state that a definition may rely on."""
    text = "" if isinstance(statement, Definition) else ast.unparse(statement)
    return bool(re.match(r"from __future__|sys\.path\b|[\w.]*(manual_seed|random\.seed)\(", text))
