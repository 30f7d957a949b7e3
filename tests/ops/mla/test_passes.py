"""How a prefill is cut into passes."""

import random

from kimi_k3_vl.ops.mla.passes import TILE, plan_passes


def test_passes_cover_each_requests_keys_in_order_within_the_span():
    draw = random.Random(0)
    for _ in range(100):
        count, span, heads = draw.randint(1, 8), draw.choice([256, 65536]), draw.choice([1, 6, 12])
        new = tuple(draw.randint(1, 2 ** draw.randint(0, 13)) for _ in range(count))
        cached = tuple(draw.randint(0, draw.choice([0, span // 9, 5 * span])) for _ in range(count))
        plan, covered = plan_passes(new, cached, heads, span, 132), [0] * count
        for pieces in plan.passes:
            tiles = blocks = 0
            for request, first, tokens, before, _, start, stop, splits in pieces.tolist():
                assert (first, tokens, before) == (
                    sum(new[:request]),
                    new[request],
                    cached[request],
                )
                assert covered[request] == start < stop
                covered[request] = stop
                tiles += -(-(stop - start) // TILE)
                blocks += -(-tokens // TILE) * heads * splits
            assert tiles <= plan.key_tiles <= span // TILE
            assert blocks <= plan.blocks
        assert covered == [a + b for a, b in zip(new, cached, strict=True)]
