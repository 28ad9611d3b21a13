"""What the comments in a CSV file from CmdStan or RStan say about its rows."""

import math
import re
from collections.abc import Sequence

from ..errors import InputError


def warm_up_rows(comments: Sequence[str], rows: int) -> int:
    """How many of the rows are warm-up. It is zero for any file that is not Stan's."""
    settings = dict(re.findall(r"^#\s*(\w+)\s*=\s*(\S+)", "\n".join(reversed(comments)), re.MULTILINE))
    if not settings.keys() & {"stan_version_major", "save_warmup"}:
        return 0
    if settings.get("method", "sample") not in ("sample", "sampling"):
        raise InputError(f"it comes from Stan's {settings['method']!r} method, not from sampling.")
    if "warmup" in settings:  # RStan counts the warm-up among its iterations, and saves it unless told not to.
        warm_up, saved = int(settings["warmup"]), settings.get("save_warmup", "1")
        draws = int(settings.get("iter", warm_up)) - warm_up
    else:
        warm_up, saved = int(settings.get("num_warmup", 0)), settings.get("save_warmup", "0")
        draws = int(settings.get("num_samples", 0))
    if saved.lower() not in ("1", "true") or settings.get("algorithm") == "fixed_param":
        warm_up = 0
    warm_up, draws = (math.ceil(count / int(settings.get("thin", 1))) for count in (warm_up, draws))
    if rows < warm_up + draws:
        raise InputError(f"it is cut short: it has {rows} rows, and its header promises {warm_up + draws}.")
    if warm_up and draws and rows > warm_up + draws:
        raise InputError(
            f"it has {rows} rows where its header promises {warm_up + draws}, so its warm-up cannot be told from its "
            "draws. Give each chain's own file."
        )
    return warm_up
