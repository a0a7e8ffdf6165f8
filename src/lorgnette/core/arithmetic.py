"""Integer arithmetic that Python has no operator for."""


def ceil_div(dividend: int, divisor: int) -> int:
    """Divides and rounds up, without the float that `math.ceil` would go through."""
    return -(-dividend // divisor)
