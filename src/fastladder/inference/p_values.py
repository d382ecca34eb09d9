"""Format a p-value, as a bound if it is at the smallest value that its method can give."""

import math

_MIN_EXACT_P_VALUE = 1e-300  # a normal tail underflows near here


def format_p_value(
    p_value: float,
    mock_count: int | None = None,
    *,
    error: float | None = None,
    tail_count: int = 1,
    digits: int = 3,
) -> str:
    """Return "p = 0.12" or, if no mock is as extreme as the data, a bound such as "p < 0.001".

    Parameters
    ----------
    p_value
        A tail probability, times ``tail_count``.
    mock_count
        The number of mocks from which it is estimated; None if it is exact.
    error
        Its Monte Carlo error, which a bound omits.
    tail_count
        2 for a two-sided test.
    digits
        The number of significant digits.
    """
    floor = _MIN_EXACT_P_VALUE if mock_count is None else tail_count / (mock_count + 1)
    if p_value <= floor * (1 + 1e-12) and floor < 1:
        unit = 10.0 ** (math.floor(math.log10(floor)) - 1)
        return f"p < {math.ceil(floor / unit - 1e-9) * unit:.2g}"  # rounded up, to stay a bound
    return f"p = {p_value:.{digits}g}" + ("" if error is None else f" ± {error:.1g}")
