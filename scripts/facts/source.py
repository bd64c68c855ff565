"""What one source file defines, what it uses of other packages, and the errors that it raises."""

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_GUARDS = (ast.If, ast.IfExp, ast.Try, ast.BoolOp)  # Under these, code may have checked that a name exists.
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[sdrf]")


@dataclass
class Summary:
    defined: set[str] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)
    starred: set[str] = field(default_factory=set)  # The modules from which it imports everything.
    members: dict[str, set[str]] = field(default_factory=dict)  # Of "Class.", attributes. Of "function(", keywords.
    uses: set[str] = field(default_factory=set)  # Full dotted names.
    raises: set[tuple[str, str]] = field(default_factory=set)  # A class, and a message with \0 for each gap.


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@functools.cache
def summary(path: str, source: bytes) -> Summary:
    found = Summary()
    try:
        tree = ast.parse(source)
    except SyntaxError:  # Such files have been released, and define nothing.
        return found
    aliases: dict[str, str] = {}
    for statement in _executed(tree.body):
        _read_statement(statement, path, found, aliases)
    _read_members(tree, found)
    if not path.startswith("jax/"):
        found.uses = set(_uses(tree, path, aliases))
    found.raises = set(_raises(tree))
    return found


def _executed(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A module's own statements, from all branches but those for type checkers."""
    for statement in body:
        if isinstance(statement, ast.If):
            for_checkers = ast.unparse(statement.test).endswith("TYPE_CHECKING")
            yield from _executed([*(() if for_checkers else statement.body), *statement.orelse])
        elif isinstance(statement, ast.Try | ast.With):
            yield from _executed([*statement.body, *getattr(statement, "orelse", ())])
        else:
            yield statement


def _origin(statement: ast.ImportFrom, path: str) -> str:
    parents = path.split("/")[: -statement.level] if statement.level else []
    return ".".join([*parents, *filter(None, [statement.module])])


def _targets(statement: ast.stmt) -> list[str]:
    targets = statement.targets if isinstance(statement, ast.Assign | ast.Delete) else []
    targets = [statement.target] if isinstance(statement, ast.AnnAssign) else targets
    return [node.id for target in targets for node in getattr(target, "elts", [target]) if isinstance(node, ast.Name)]


def _read_statement(statement: ast.stmt, path: str, found: Summary, aliases: dict[str, str]) -> None:
    if isinstance(statement, ast.Import):
        for alias in statement.names:
            root = alias.name.partition(".")[0]
            aliases[alias.asname or root] = alias.name if alias.asname else root
            found.imported.add(alias.asname or root)
    elif isinstance(statement, ast.ImportFrom):
        for alias in statement.names:
            if alias.name == "*":
                found.starred.add(_origin(statement, path))
                continue
            aliases[alias.asname or alias.name] = f"{_origin(statement, path)}.{alias.name}"
            is_exported = alias.asname == alias.name or path.endswith("__init__.py")
            (found.defined if is_exported else found.imported).add(alias.asname or alias.name)
    elif isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
        found.defined.add(statement.name)
    elif isinstance(statement, ast.Delete):
        found.defined -= set(_targets(statement))
        found.imported -= set(_targets(statement))
    elif _targets(statement) == ["_deprecations"] and isinstance(statement.value, ast.Dict):
        # JAX serves deprecated names from this table, in which a removed one has None for its value.
        for key, entry in zip(statement.value.keys, statement.value.values, strict=True):
            if isinstance(key, ast.Constant) and not ast.unparse(entry).endswith("None)"):
                found.defined.add(key.value)
    else:
        found.defined.update(_targets(statement))


def _keywords(function: ast.FunctionDef) -> set[str]:
    names = {each.arg for each in (*function.args.args, *function.args.kwonlyargs)} - {"self", "cls"}
    return names | {"**"} if function.args.kwarg else names


def _read_members(tree: ast.Module, found: Summary) -> None:
    for statement in _executed(tree.body):
        if isinstance(statement, _FUNCTIONS):
            found.members.setdefault(f"{statement.name}(", set()).update(_keywords(statement))
        if not isinstance(statement, ast.ClassDef):
            continue
        methods = [each for each in statement.body if isinstance(each, _FUNCTIONS)]
        fields = {name for each in statement.body for name in _targets(each)}
        stored = {
            node.attr
            for node in ast.walk(statement)
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }
        found.members[f"{statement.name}."] = {each.name for each in methods} | fields | stored
        found.members[f"{statement.name}.__init__("] = fields  # Those of a dataclass.
        found.members |= {f"{statement.name}.{each.name}(": _keywords(each) for each in methods}


def _uses(node: ast.AST, path: str, aliases: dict[str, str]) -> Iterator[str]:
    if isinstance(node, _GUARDS):
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{_origin(node, path)}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", dotted := ast.unparse(node)):
        root, _, rest = dotted.partition(".")
        if root in aliases:
            yield f"{aliases[root]}.{rest}"
    else:
        for child in ast.iter_child_nodes(node):
            yield from _uses(child, path, aliases)


def _text(node: ast.AST, variables: dict[str, str]) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return _PLACEHOLDER.sub("\0", node.value)
    if isinstance(node, ast.JoinedStr):
        return "".join(_text(each, {}) for each in node.values)
    if isinstance(node, ast.BinOp):
        return _text(node.left, variables) + (_text(node.right, variables) if isinstance(node.op, ast.Add) else "")
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "format":
        return _text(node.func.value, variables)
    return variables.get(node.id, "\0") if isinstance(node, ast.Name) else "\0"


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements(child)


def _raises(tree: ast.Module) -> Iterator[tuple[str, str]]:
    variables: dict[str, str] = {}  # A message is often built on the line above.
    for node in _statements(tree):
        if isinstance(node, ast.Assign):
            variables |= dict.fromkeys(_targets(node), _text(node.value, variables))
        elif isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call) and node.exc.args:
            yield ast.unparse(node.exc.func).rpartition(".")[2], _text(node.exc.args[0], variables)
