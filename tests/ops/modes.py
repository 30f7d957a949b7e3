"""Other ways to run every op inside a block."""

from kimi_k3_vl.ops.core.op import interposed


def references():
    """Runs every op as its reference, on any device."""
    return interposed(lambda op, args, kwargs: op.reference(*args, **kwargs))


def validating():
    def call(op, args, kwargs):
        op.is_valid(*args, **kwargs)
        return op.run(*args, **kwargs)

    return interposed(call)
