"""Matrix multiplication and attention with integer dot products.

Both operands are rounded to integers in groups, each group with a float32 scale. A group's dot
product is exact, so its terms may add in any order. Groups then add as floats, in a fixed order.

No dot product overflows 32 bits. Tokens' groups are scaled to a Euclidean length under 2**15, the
other operand's have a length of at most 2**16, and a dot product is at most the product of lengths.
"""
