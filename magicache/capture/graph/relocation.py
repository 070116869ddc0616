"""Make Inductor's wrapper fit another rank. See Note [Group labels] and Note [The current GPU]."""

import ast

from magicache.state import distributed, operators
from magicache.state.devices import current_gpu
from magicache.torch_compat.compiler.inductor import TAKE_A_DEVICE_INDEX


class Relocation(ast.NodeTransformer):
    """Puts variables in place of the names of groups and of the current GPU's index."""

    def __init__(self) -> None:
        self._labels, self._gpu = distributed.labels(), current_gpu()
        self._variables: dict[str, str] = {}
        self.groups: set[str] = set()  # labels
        self.fixed_names: set[str] = set()  # of groups, where they stand in some other place

    def applied_to(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Return a wrapper's statements with those variables in them, and with the lines that define the variables."""
        has_places = bool(self._labels) or self._gpu is not None
        changed = [self.visit(statement) for statement in statements] if has_places else statements
        lines = [f"from {distributed.__name__} import name_of as magicache_group_name"]
        lines += [f"{variable} = {value}" for value, variable in self._variables.items()]
        first = next((i + 1 for i, s in enumerate(changed) if ast.unparse(s) == "import torch"), 0)
        return [*changed[:first], *ast.parse("\n".join(lines)).body, *changed[first:]]

    def _variable(self, value: str, old: ast.expr) -> ast.expr:
        name = self._variables.setdefault(value, f"magicache_{len(self._variables)}")
        return ast.copy_location(ast.Name(name, ast.Load()), old)

    def _index(self, node: ast.expr) -> ast.expr:
        is_current = isinstance(node, ast.Constant) and type(node.value) is int and node.value == self._gpu
        return self._variable("torch.cuda.current_device()", node) if is_current else node

    def _group(self, node: ast.expr) -> ast.expr:
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in self._labels):
            return node
        self.groups.add(self._labels[node.value])
        return self._variable(f"magicache_group_name({self._labels[node.value]!r})", node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee = ast.unparse(node.func)
        if callee.endswith(TAKE_A_DEVICE_INDEX):
            node.args = [*map(self._index, node.args)]
        is_gpu = callee in ("device", "torch.device") and "'cuda'" in ast.unparse(node)
        is_operator = bool(self._labels) and callee.startswith("torch.ops.")
        position = operators.group_position(operators.load(callee[len("torch.ops.") :])) if is_operator else None
        if position is not None and position < len(node.args):
            node.args[position] = self._group(node.args[position])
        for keyword in node.keywords:
            if is_gpu and keyword.arg == "index":
                keyword.value = self._index(keyword.value)
            elif position is not None and keyword.arg == "group_name":
                keyword.value = self._group(keyword.value)
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if isinstance(node.value, str) and node.value in self._labels:
            self.fixed_names.add(node.value)
        is_current = node.value == f"cuda:{self._gpu}"
        return self._variable("f'cuda:{torch.cuda.current_device()}'", node) if is_current else node
