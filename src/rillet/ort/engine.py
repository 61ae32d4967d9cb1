"""What runs behind a session: the file's header, and the programs for its feeds."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from rillet.driver import cache
from rillet.driver.programs import compile_recipe, sizes_among
from rillet.driver.recipes.files import FromFile, model_file
from rillet.formats.onnx.header import Header, Port, header_of
from rillet.formats.sources import ModelFile
from rillet.graph import Error
from rillet.ort.environment import threads_for
from rillet.ort.errors import InvalidArgument, InvalidProtobuf, NoSuchFile, Refusal
from rillet.ort.options import SessionOptions

if TYPE_CHECKING:
    from onnx import ModelProto

Runner: TypeAlias = Callable[[Mapping[str, Any]], Mapping[str, Any]]
Ranks: TypeAlias = tuple[tuple[str, int], ...]

_MANY_BYTES = 4 << 20
"""Of unwanted outputs in one run: enough to be worth another compile."""
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class Engine:
    def __init__(self, source: str | bytes, options: SessionOptions) -> None:
        if not source:
            raise InvalidArgument("the model is empty. Give a path, or the bytes of an ONNX file.")
        with _raising(NoSuchFile):
            self._file = model_file(source)
        with _raising(InvalidProtobuf):
            header = _header(self._file)
        self.header = _with_sizes(header, options)
        self._threads, self._sizes = threads_for(options), dict(options._sizes_by_label)
        ports = {port.name for port in header.defaults}
        self._fixed = {name: x.copy() for name, x in options._initializers.items() if name not in ports}
        self._defaults = {name: x.copy() for name, x in options._initializers.items() if name in ports}
        self._scalars: list[str] = []
        """The inputs that are declared as scalars, which onnxruntime lets have any shape."""
        self._runners: dict[tuple[Ranks, tuple[str, ...] | None], Runner] = {}
        self._cuttable: Runner | None = None
        self._narrowed: dict[tuple[str, ...], Runner] = {}
        with _raising(Refusal):
            self._usual = self._prepare(source, options)

    def _prepare(self, source: str | bytes, options: SessionOptions) -> Runner:
        header = self.header
        folder = options._entries.get(_DATA_FOLDER) if isinstance(source, bytes) else None
        if options.optimized_model_filepath:
            _save(self._whole(folder), os.fspath(options.optimized_model_filepath))
        if any(port.type.startswith(("seq(tensor", "optional")) for port in (*header.inputs, *header.outputs)):
            return self._with_containers(self._whole(folder))
        if folder or "rillet.version" in header.properties:
            self._file = model_file(self._whole(folder))
        self._cuttable = self._compiled(())
        return self._cuttable

    def runner_for(self, feeds: Mapping[str, Any]) -> Runner:
        """The feeds have been checked against the header."""
        ranks = tuple((name, rank) for name in self._scalars if (rank := feeds[name].ndim))
        if not ranks:
            return self._usual
        with _raising(Refusal):
            return self._compiled(ranks)

    def narrowed(self, runner: Runner, names: tuple[str, ...]) -> Runner:
        """For a caller that wants only some outputs. If the first run shows the rest to be large, they are cut off."""
        if runner is not self._cuttable:
            return runner
        return self._narrowed.get(names) or partial(self._run_and_narrow, names)

    def _run_and_narrow(self, names: tuple[str, ...], feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        results, runner = self._usual(feeds), self._usual
        sizes = {name: getattr(x, "nbytes", 0) for name, x in results.items()}
        wanted = sum(sizes.get(name, 0) for name in names)
        if sizes.keys() >= set(names) and sum(sizes.values()) - wanted > max(wanted, _MANY_BYTES):
            with suppress(Error):  # as when nothing may be compiled
                runner = self._compiled((), names)
        self._narrowed[names] = runner
        return results

    def _compiled(self, ranks: Ranks, outputs: tuple[str, ...] | None = None) -> Runner:
        if (ranks, outputs) not in self._runners:
            self._runners[ranks, outputs] = self._compile(ranks, outputs)
        return self._runners[ranks, outputs]

    def _compile(self, ranks: Ranks, outputs: tuple[str, ...] | None) -> Runner:
        facts = {name: ",".join("?" * rank) for name, rank in ranks}
        recipe = FromFile(self._file, {**self._fixed, **facts} or None, outputs)
        if not (ranks or outputs):
            self._scalars = [name for name, fact in recipe.inputs.items() if fact.shape == ()]
        run = compile_recipe(recipe, self._threads, sizes=sizes_among(recipe, self._sizes)).run
        if not (self._fixed or self._defaults or outputs):
            return run
        read = {*recipe.inputs, *recipe.defaults}  # a cut drops unread inputs, and setting a weight is one
        defaults = self._defaults
        return lambda feeds: run({name: x for name, x in {**defaults, **feeds}.items() if name in read})

    def _with_containers(self, model: ModelProto) -> Runner:
        from onnx import numpy_helper  # for start-up time

        from rillet.onnx_backend import BackendRep

        for tensor in model.graph.initializer:
            if tensor.name in self._fixed:
                tensor.CopyFrom(numpy_helper.from_array(self._fixed[tensor.name], tensor.name))
        backend, names = BackendRep(model, self._threads), [port.name for port in self.header.outputs]
        defaults = self._defaults
        return lambda feeds: dict(zip(names, backend.run({**defaults, **feeds}), strict=True))

    def _whole(self, folder: str | None) -> ModelProto:
        """With its external data, and as a plain model: the caller feeds the state of one that rillet saved."""
        import onnx  # for start-up time

        from rillet.formats.onnx.metadata import foreign

        model = self._file.message()
        if folder := folder or next((str(path.parent) for path in self._file.paths([])), None):
            try:
                onnx.load_external_data_for_model(model, folder)
            except (OSError, ValueError, onnx.checker.ValidationError) as error:
                raise Refusal(f"cannot read the model's external data: {error}") from None
        onnx.helper.set_model_props(model, foreign(self.header.properties))
        return model


@contextmanager
def _raising(kind: type[Error]) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise kind(str(error)) from None


def _header(file: ModelFile) -> Header:
    header: Header | None = cache.fetch(("header", file.digest), [Header, Port])
    if header is None:
        cache.store(("header", file.digest), header := header_of(file.message(needs_weights=False)), [Header, Port])
    return header


def _with_sizes(header: Header, options: SessionOptions) -> Header:
    """With the sizes that the options fix. An output's label is fixed with the inputs' that it repeats."""
    sizes = dict(options._sizes_by_label)

    def fixed(port: Port) -> Port:
        shape = list(port.shape)
        for axis, (dim, denotation) in enumerate(zip(port.shape, port.denotations, strict=True)):
            size = options._sizes_by_denotation.get(
                denotation.lower(), sizes.get(dim) if isinstance(dim, str) else None
            )
            if size is not None and not isinstance(dim, int):
                shape[axis] = size
                sizes.update({dim: size} if dim else {})
        return replace(port, shape=tuple(shape))

    return replace(header, inputs=tuple(map(fixed, header.inputs)), outputs=tuple(map(fixed, header.outputs)))


def _save(model: ModelProto, path: str) -> None:
    """What rillet optimises goes to its own cache, so a program that keeps "the optimised model" gets the model."""
    import onnx  # for start-up time

    if path.endswith(".ort"):
        raise Refusal(
            f'cannot write "{path}" in onnxruntime\'s own format. Name an .onnx file, or leave that option out.'
        )
    try:
        onnx.save(model, path, format="protobuf")
    except (OSError, ValueError) as error:
        raise Refusal(f'cannot write "{path}": {error}. Leave out optimized_model_filepath.') from None
