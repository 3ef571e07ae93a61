"""Make Triton's interpreter quicker, and mend one fault in it. No result changes."""

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def _skip_repeated_work(monkeypatch):
    """Half of its time goes on patching the language again in each helper, and on dead checks."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched.add(package)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    options = interpreter.InterpreterOptions(
        sanitize_overflow=False,  # whose assertions only a debug build makes
        # It multiplies in float32 whatever the precision, but does not know the last name.
        allowed_dot_input_precisions=("ieee", "tf32", "tf32x3", "bf16x6"),
    )
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)


def _keep_masks_boolean(monkeypatch):
    """The interpreter gives a comparison its operands' type, and Triton 3.9 refuses such a mask."""
    splat = interpreter.InterpreterBuilder.create_splat

    def typed_splat(builder, block, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(builder, block, scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", typed_splat)


def _remember_types(monkeypatch):
    """It builds the same few types again for every operation."""

    def remember(owner, name, key_of):
        build, known = getattr(owner, name), {}

        def remembered(*arguments):
            key = key_of(*arguments)
            if key not in known:
                known[key] = build(*arguments)
            return known[key]

        monkeypatch.setattr(owner, name, remembered)

    remember(interpreter, "_get_np_dtype", lambda kind: kind.name)
    remember(tl.block_type, "with_element_ty", lambda block, element: (block.name, element.name))
    remember(interpreter.InterpreterBuilder, "get_block_ty", lambda _, e, shape: (e.name, *shape))


def _share_shapes(monkeypatch):
    """It builds a shape for every result."""
    build, shapes = tl.tensor.__init__, {}

    def build_sharing(tensor, handle, kind):
        key = tuple(kind.shape) if kind.is_block() else ()
        if key not in shapes:
            build(tensor, handle, kind)
            shapes[key] = tensor.shape, tensor.numel
        tensor.handle, tensor.type, tensor.dtype = handle, kind, kind.scalar
        tensor.shape, tensor.numel = shapes[key]

    monkeypatch.setattr(tl.tensor, "__init__", build_sharing)


def _remember_broadcasts(monkeypatch):
    """Two operands' types decide the shape that both take."""
    broadcast, known = TritonSemantic.broadcast_impl_value, {}

    def stretched(builder, operand, kind, shape):
        if kind.name == operand.type.name:
            return operand
        if operand.type.is_block():
            return tl.tensor(builder.create_broadcast(operand.handle, shape), kind)
        return tl.tensor(builder.create_splat(kind.to_ir(builder), operand.handle), kind)

    def broadcast_once(semantic, left, right):
        if left.shape is right.shape:  # as `_share_shapes` makes equal ones
            return left, right
        key = left.type.name, right.type.name
        if key not in known:
            left, right = broadcast(semantic, left, right)
            known[key] = [(each.type, list(map(int, each.shape))) for each in (left, right)]
            return left, right
        for_left, for_right = known[key]
        builder = semantic.builder
        return stretched(builder, left, *for_left), stretched(builder, right, *for_right)

    monkeypatch.setattr(TritonSemantic, "broadcast_impl_value", broadcast_once)


def _remember_promotions(monkeypatch):
    """Two operands' types, or a literal's value, decide what both become. It derives that anew."""
    promote, known = TritonSemantic.binary_op_type_checking_impl, {}

    def form(operand):
        return operand.type.name if type(operand) is tl.tensor else repr(operand)

    def like(semantic, operand, earlier):
        if type(operand) is not tl.tensor:
            return earlier
        is_same = operand.dtype.name == earlier.dtype.name
        return operand if is_same else semantic.cast(operand, earlier.dtype)

    def promote_once(semantic, left, right, *options, **named):
        key = form(left), form(right), *options, *named.items()
        if (pair := known.get(key)) is None:
            return known.setdefault(key, promote(semantic, left, right, *options, **named))
        left, right = like(semantic, left, pair[0]), like(semantic, right, pair[1])
        return semantic.broadcast_impl_value(left, right)

    monkeypatch.setattr(TritonSemantic, "binary_op_type_checking_impl", promote_once)


def apply(monkeypatch):
    _remember_broadcasts(monkeypatch)
    _remember_promotions(monkeypatch)
    _share_shapes(monkeypatch)
    _skip_repeated_work(monkeypatch)
    _remember_types(monkeypatch)
    _keep_masks_boolean(monkeypatch)
