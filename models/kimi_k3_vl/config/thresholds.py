"""The step sizes at which the work changes its form."""

# A GEMV multiplies this many tokens in one pass over its weights.
MAX_SMALL_TOKENS = 8
# A projection is built for each of these token counts, and a step takes the first that holds it.
TOKEN_TILES = (MAX_SMALL_TOKENS, 16, 32, 64, 128)
# The targets' decode path takes this many tokens. A longer step sorts its tokens by expert, and
# has enough rows to divide the residual updates between the ranks.
MAX_WIDE_TOKENS = TOKEN_TILES[-1]
# Up to this many tokens, the experts' last kernel adds up each token's experts and pushes the sums.
# Beyond that, the sums leave too little shared memory for the weights, so the push is a launch.
MAX_FUSED_PUSH_TOKENS = 32
# Up to this many tokens, that kernel shares its SMs with the one before it, and so starts sooner.
# Beyond that, it gains more from twice the warps.
MAX_SHARED_SM_TOKENS = 12
# If a rank has more than this many of a token's expert channels on average, as each of 8 ranks
# does, the warps gain more as soon as a step has a second tile of 8 tokens.
MAX_SHARED_SM_CHANNELS = 4096
# A sum over ranks is one-shot while a rank receives at most this many bytes. Beyond that, the
# second hop of a two-shot sum costs less than sending whole rows to every rank.
MAX_ONE_SHOT_BYTES = 3 << 20


def token_tile(tokens: int) -> int:
    return next(tile for tile in TOKEN_TILES if tokens <= tile)


def one_shot_rows(row_bytes: int, ranks: int) -> int:
    """The most rows that are summed in one shot. A small step's kernels cannot scatter."""
    fitting = MAX_ONE_SHOT_BYTES // (row_bytes * ranks)
    return min(max(fitting, MAX_SMALL_TOKENS), MAX_WIDE_TOKENS)
