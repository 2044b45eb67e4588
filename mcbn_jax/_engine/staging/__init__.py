"""Splitting one pass of a model by what each of its steps depends on.

The layers ahead of the first stochastic one are the same for every draw, and the `rsqrt` of a
variance is the same for every row. XLA does not lift either out of nested loops, so it is done
here, for any model and without its help:

1. `flatten` traces the pass into a list of steps, each marked with what it varies by.
2. `partition` sorts the steps into four stages.
3. `run` turns the stages back into JAX functions.

For `relu((x @ w - mean) * rsqrt(var + eps))`, the product runs once for each row, the `rsqrt` once
for each draw, and only the subtraction, the scaling and the `relu` for each pair of them.
"""
