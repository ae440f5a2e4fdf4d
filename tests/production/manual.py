"""The manual's own SQL, so that what it tells an operator to run is what is tested."""

import re
from pathlib import Path

_HOW_TO = Path(__file__).parents[2] / "docs/how-to"


def sql_under(page, heading):
    section = (_HOW_TO / page).read_text().partition(f"# {heading}\n")[2]
    return re.search(r"```sql\n(.*?)```", section, re.DOTALL)[1]
