"""Trying edits of a source file in replays. An edit exists only in memory, as code to run and as a diff."""

import ast
import difflib
import gc
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType

from lightning_nanguard.diagnosis.findings import Patch
from lightning_nanguard.diagnosis.patches.templates import Edit, edits_for, edits_for_mask
from lightning_nanguard.rerun.replay import Attempt, Request
from lightning_nanguard.rerun.replayer import Answer, Replayer
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.rerun.tracing.origins import Origin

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


MAX_EDITS = 5
MAX_GOOD_BATCH_TESTS = 2
ABSURD = 100
"""A patched loss that is this many times a good one, or 1 if that is more, only hides the fault."""


def find_patch(origin: Origin, replayer: Replayer, good: Request | None) -> Patch | str:
    """Return an edit that cures the bad step and leaves a ``good`` batch as it was, or else say why there is none."""
    flaws, before, has_tried = [], None, False
    as_function = not replayer.scene.suspect.extent.has_loss
    whole = Request(with_earlier_batches=not as_function, runs_to_end=True, as_function=as_function)
    if as_function and (replayer.scene.suspect.has_raised or not replayer.run(whole).failed):
        return ""
    for source, edit in islice(_candidates(origin, replayer.scene), MAX_EDITS):
        if good is None:
            return "there is no good batch on which to test one"
        bad, has_tried = _edited(whole, source, edit), True
        if not (cured := replayer.run(bad)).passed:
            continue
        good = replace(good, sketches_gradients=True, as_function=as_function)
        before = before or replayer.run(good)
        usual = max(abs(before.loss), 1 / len(replayer.scene.window))
        if abs(cured.loss) > ABSURD * usual:
            flaws.append(f"only hides the fault: its loss is {cured.loss:.3g}")
        elif _hangs_on_constant(cured.loss, usual, replayer, bad, source, edit):
            flaws.append("the loss then hangs on the edit's own constant")
        elif _are_alike(before, replayer.run(_edited(good, source, edit))):
            return replace(source.patch(source.edited(edit)), is_tested_with_loss=not as_function)
        else:
            flaws.append("changes a good batch too")
        if len(flaws) == MAX_GOOD_BATCH_TESTS:
            break
    if flaws:
        return f"an edit makes the step finite, but {flaws[0]}"
    return "the usual edits don't make this step finite" if has_tried else ""


def _hangs_on_constant(
    loss: float, usual: float, replayer: Replayer, bad: Request, source: SourceFile, edit: Edit
) -> bool:
    if edit.variant is None:
        return False
    varied = replayer.run(_edited(bad, source, edit._replace(text=edit.variant)))
    return varied.passed and abs(varied.loss - loss) > max(usual, min(abs(loss), abs(varied.loss)))


def _edited(request: Request, source: SourceFile, edit: Edit) -> Request:
    return replace(request, change=partial(_with_edit, source.path, source.edited(edit)))


def _source_of(path: str, scene: Scene) -> SourceFile | None:
    if path not in scene.sources:
        try:
            scene.sources[path] = SourceFile(path)
        except (OSError, SyntaxError, ValueError):  # a notebook's cell, or a file that has changed since
            scene.sources[path] = None
    return scene.sources[path]


def _with_edit(path: str, edited: bytes, scene: Scene) -> AbstractContextManager[None]:
    source = _source_of(path, scene)
    return nullcontext() if source is None else source.running(edited)


def _candidates(origin: Origin, scene: Scene) -> Iterator[tuple[SourceFile, Edit]]:
    """Yield each edit with its file, starting with the mask if the op has misused one."""
    for place in (origin.parent, origin):
        line = place.site.lines[0] if place and place.site and place.site.lines else None
        if line is not None and (source := _source_of(line.file, scene)) is not None:
            is_mask = place is not origin
            edits = edits_for_mask(source.tree, line.number) if is_mask else edits_for(origin, source.tree, line.number)
            yield from ((source, edit) for edit in edits)


def _are_alike(before: Answer, after: Answer) -> bool:
    """Say whether two replays of a good batch differ by no more than rounding."""
    return before.passed and after.passed and all(map(_are_alike_on_rank, before.by_rank, after.by_rank))


def _are_alike_on_rank(before: Attempt, after: Attempt) -> bool:
    if not math.isclose(before.loss, after.loss, rel_tol=1e-3 if before.uses_half else 1e-5):
        return False
    tolerance = 1e-2 if before.uses_half else 1e-4
    # A gradient that is 0 in exact arithmetic, such as that of a bias before BatchNorm, holds only the others' noise.
    noise = 0.1 * tolerance * math.hypot(*(value for sketch in before.sketches for value in sketch or ())) + 1e-9
    return all(
        old is new if old is None or new is None else math.dist(old, new) <= tolerance * math.hypot(*old) + noise
        for old, new in zip(before.sketches, after.sketches, strict=True)
    )
