"""The step sizes at which the work changes its form."""

# A GEMV multiplies this many tokens in one pass over its weights.
MAX_SMALL_TOKENS = 8
# The targets' decode path takes this many tokens. A longer step sorts its tokens by expert, and
# has enough rows to divide the residual updates between the ranks.
MAX_WIDE_TOKENS = 64
