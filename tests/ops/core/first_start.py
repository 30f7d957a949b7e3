"""What every host owes a kernel that has never run on the GPU present."""

import pytest

from kimi_k3_vl.ops.core import self_check


def assert_checked_at_start(op, start, monkeypatch, folder):
    """A wrong kernel stops `start`. A right one is checked at the first start, and not again."""
    monkeypatch.setattr(type(op), "ARCHS", ())
    monkeypatch.setattr(self_check, "cache_folder", lambda: folder)
    launch, check_cell, checked = type(op).launch, self_check.check_cell, []
    with monkeypatch.context() as patch:
        patch.setattr(type(op), "launch", lambda *args, **kw: launch(*args, **kw).mul_(1.1))
        with pytest.raises(self_check.SelfCheckError, match=f"cannot serve:\n  {op.name}, "):
            start()
    monkeypatch.setattr(
        self_check, "check_cell", lambda *args: checked.append(args[0]) or check_cell(*args)
    )
    for _ in range(2):
        start()
        assert checked == [op] * len(op.CELLS)
