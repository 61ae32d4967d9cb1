"""Writes TFLite files, with the `tflite` package's schema alone."""

import flatbuffers
import numpy as np
import tflite


class Table:
    """A table of the schema. Lists and arrays become vectors, and `later` adds a field past the schema's last."""

    def __init__(self, kind, *, later=False, **fields):
        self.kind, self.later, self.fields = kind, later, fields

    def write(self, builder):
        values = {name: _written(builder, value) for name, value in self.fields.items() if value is not None}
        getattr(tflite, f"{self.kind}Start")(builder)
        if self.later:
            builder.current_vtable.append(0)
            builder.PrependInt32Slot(len(builder.current_vtable) - 1, 1, 0)
        for name, value in values.items():
            getattr(tflite, f"{self.kind}Add{name.title().replace('_', '')}")(builder, value)
        return builder.EndObject()


def _written(builder, value):
    match value:
        case Table():
            return value.write(builder)
        case str():
            return builder.CreateString(value)
        case np.ndarray():
            builder.Prep(16, value.nbytes)
            return builder.CreateNumpyVector(value)
        case list():
            offsets = [table.write(builder) for table in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
    return value


def _integers(values):
    return np.array(values, np.int32)


class Subgraph:
    """Tensors are their indices. None is an input that is left out."""

    def __init__(self, file):
        self.file, self.index = file, len(file.subgraphs)
        self.tensors, self.operators, self.inputs, self.outputs = [], [], [], []

    def tensor(self, name, shape=(), dtype="float32", *, scale=None, zero=0, axis=0, **fields):
        if scale is not None:
            scale = np.array(scale, np.float32).reshape(-1)
            zero = np.full(scale.shape, zero, np.int64)
            fields["quantization"] = Table(
                "QuantizationParameters", scale=scale, zero_point=zero, quantized_dimension=axis
            )
        if -1 in shape:
            fields["shape_signature"] = _integers(shape)
        kind = getattr(tflite.TensorType, dtype.upper())
        self.tensors.append(Table("Tensor", name=name, shape=abs(_integers(shape)), type=kind, **fields))
        return len(self.tensors) - 1

    def input(self, *arguments, **fields):
        self.inputs.append(self.tensor(*arguments, **fields))
        return self.inputs[-1]

    def output(self, *arguments, **fields):
        self.outputs.append(self.tensor(*arguments, **fields))
        return self.outputs[-1]

    def constant(self, array, name=None, **fields):
        self.file.buffers.append(array.tobytes())
        fields = {"shape": array.shape, "dtype": array.dtype.name, "buffer": len(self.file.buffers) - 1} | fields
        return self.tensor(name or f"constant{len(self.tensors)}", **fields)

    def variable(self, *arguments, **fields):
        return self.tensor(f"state{len(self.tensors)}", *arguments, is_variable=True, **fields)

    def add(self, operator, inputs, outputs, kind=None, *, custom_options=None, **options):
        """An operator that the schema does not name is a custom one, whose options are bytes."""
        code = getattr(tflite.BuiltinOperator, operator, tflite.BuiltinOperator.CUSTOM)
        custom = operator if code == tflite.BuiltinOperator.CUSTOM else None
        codes = self.file.codes
        codes.append(
            Table("OperatorCode", builtin_code=code, deprecated_builtin_code=min(code, 127), custom_code=custom)
        )
        fields = {"inputs": _integers([-1 if x is None else x for x in inputs]), "outputs": _integers(outputs)}
        if custom_options:
            fields["custom_options"] = np.frombuffer(custom_options, np.uint8)
        if kind:
            name = f"{kind}Options"
            union = "BuiltinOptions" if hasattr(tflite.BuiltinOptions, name) else "BuiltinOptions2"
            field = "builtin_options" + "_2" * union.endswith("2")
            fields |= {f"{field}_type": getattr(getattr(tflite, union), name), field: Table(name, **options)}
        self.operators.append(Table("Operator", opcode_index=len(codes) - 1, **fields))
        return outputs[0] if outputs else None

    def table(self):
        ends = {"inputs": _integers(self.inputs), "outputs": _integers(self.outputs)}
        return Table("SubGraph", tensors=self.tensors, operators=self.operators, **ends)


class File:
    def __init__(self):
        self.subgraphs, self.buffers, self.codes, self.signatures = [], [b""], [], []

    def subgraph(self):
        self.subgraphs.append(Subgraph(self))
        return self.subgraphs[-1]

    def signature(self, key, subgraph, inputs, outputs):
        ends = {
            side: [Table("TensorMap", name=name, tensor_index=index) for name, index in keys.items()]
            for side, keys in (("inputs", inputs), ("outputs", outputs))
        }
        self.signatures.append(Table("SignatureDef", signature_key=key, subgraph_index=subgraph.index, **ends))

    def content(self, *, outside=False):
        """With `outside`, the buffers follow the flatbuffer, as they do in files of over 2 GB."""
        if not outside:
            return self._flatbuffer(
                [Table("Buffer", data=np.frombuffer(x, np.uint8) if x else None) for x in self.buffers]
            )

        def located(start):
            offsets = start + np.cumsum([0, *map(len, self.buffers)])
            places = zip(offsets.tolist(), self.buffers, strict=False)
            return self._flatbuffer([Table("Buffer", offset=at if x else None, size=len(x)) for at, x in places])

        return located(len(located(2))) + b"".join(self.buffers)

    def _flatbuffer(self, buffers):
        builder, subgraphs = flatbuffers.Builder(), [subgraph.table() for subgraph in self.subgraphs]
        parts = {"operator_codes": self.codes, "subgraphs": subgraphs, "signature_defs": self.signatures}
        builder.Finish(Table("Model", version=3, buffers=buffers, **parts).write(builder), b"TFL3")
        return bytes(builder.Output())
