"""How users write the names of nodes in a table."""

import re

MEMBERS = "members"


def is_member_column(name: str) -> bool:
    return re.fullmatch(r"(member|node)[ _]?\d+", name) is not None


def split_members(cell: str) -> list[str]:
    """Names with spaces between. One that holds a space stands in double quotes."""
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]+)"|(\S+)', cell)]
