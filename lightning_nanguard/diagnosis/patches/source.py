"""An edit of a source file that exists only in memory: as a diff, and as code to run in a replay."""

import ast
import difflib
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType

from lightning_nanguard.diagnosis.findings import Patch
from lightning_nanguard.diagnosis.patches.templates import Edit

MAX_SOURCE_BYTES = 2**20


class SourceFile:
    """One of the user's files, and the live functions that it defines."""

    def __init__(self, path: str) -> None:
        if os.path.getsize(path) > MAX_SOURCE_BYTES:
            raise OSError(f"{path} is too large to try edits of")
        self.path, self.data = path, Path(path).read_bytes()
        self.data.decode()  # a diff of any other encoding would not apply
        self.tree = ast.parse(self.data)
        self._codes = list(self._compiled(self.data))
        functions = (value for value in gc.get_objects() if type(value) is FunctionType)
        self._functions = [function for function in functions if function.__code__.co_filename == path]

    def edited(self, edit: Edit) -> bytes:
        """Return the file's contents with an edit. Every line stays where it is."""
        node, lines = edit.node, self.data.removeprefix(_MARK).splitlines(keepends=True)
        first = len(_MARK) if self.data.startswith(_MARK) else 0
        start = first + sum(map(len, lines[: node.lineno - 1])) + node.col_offset
        end = first + sum(map(len, lines[: (node.end_lineno or 0) - 1])) + (node.end_col_offset or 0)
        old = self.data[start:end].decode()
        if edit.text.startswith("+"):
            body = old[:-1].rstrip()
            new = f"{body}{'' if body.endswith(('(', ',')) else ','} {edit.text[1:]}{old[len(body) :]}"
        else:
            is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
            has_brackets = self.data[start - 1 : start] + self.data[end : end + 1] == b"()"
            if (
                has_brackets
                and not is_atom
                and not self.data[start - 2 : start - 1].isalnum()
                and edit.text[:2] == "{}"
            ):
                start, end, old, is_atom = start - 1, end + 1, f"({old})", True
            new = edit.text.replace("{}", old if is_atom else f"({old})")
        return self.data[:start] + new.encode() + self.data[end:]

    @contextmanager
    def running(self, edited: bytes) -> Iterator[None]:
        """Give the live functions their edited code during a block. One that differs from the file keeps its own."""
        changes = {old: new for old, new in zip(self._codes, self._compiled(edited), strict=True) if old != new}
        originals = [(function, function.__code__) for function in self._functions if function.__code__ in changes]
        try:
            for function, code in originals:
                function.__code__ = changes[code]
            yield
        finally:
            for function, code in originals:
                function.__code__ = code

    def patch(self, edited: bytes) -> Patch:
        """Return an edit as a diff that ``git apply`` and ``patch -p1`` take."""
        path = Path(self.path).resolve()
        root = next((folder for folder in path.parents if (folder / ".git").exists()), None)
        root = root or (Path.cwd() if path.is_relative_to(Path.cwd()) else path.parent)
        name = path.relative_to(root).as_posix()
        before, after = ([line.decode() for line in data.splitlines(keepends=True)] for data in (self.data, edited))
        lines = difflib.unified_diff(before, after, f"a/{name}", f"b/{name}")
        return Patch("".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines), str(root))

    def _compiled(self, data: bytes) -> Iterator[CodeType]:
        waiting = [compile(data, self.path, "exec", dont_inherit=True)]
        while waiting:
            yield (code := waiting.pop())
            waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


_MARK = b"\xef\xbb\xbf"
_NO_NEWLINE = "\n\\ No newline at end of file\n"
