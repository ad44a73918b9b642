"""The pattern of each string format. Each allows the format's usual spellings, and no others."""


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _groups(count: int) -> str:
    """That many groups of an IPv6 address, or fewer."""
    return f"({_GROUP}(:{_GROUP}){{0,{count - 1}}})?" if count else ""


_HEX = "[0-9a-fA-F]"

# RFC 3339, without the year 0 and leap seconds, which most parsers refuse.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"((?!0000)[0-9]{{4}}-({_DAY})|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_AMOUNT = "[0-9]{1,9}"
_DURATION = (
    rf"P({_AMOUNT}W|(?!\z)({_AMOUNT}Y)?({_AMOUNT}M)?({_AMOUNT}D)?"
    rf"(T(?!\z)({_AMOUNT}H)?({_AMOUNT}M)?({_AMOUNT}(\.[0-9]+)?S)?)?)"
)

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"{_GROUP}(:{_GROUP}){{7}}", f"::([fF]{{4}}:)?{_IPV4}"]
    + [f"{_groups(count)}::{_groups(7 - count)}" for count in range(8)]
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_WORD}(\.{_WORD})*@([a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*\.)+[a-zA-Z]{{2,}}"

# RFC 3986, without IPv6 hosts, which would multiply the states under a maxLength.
_PLAIN = f"([a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_PATH = f"({_PLAIN}|[:@/])*"
_AUTHORITY = f"//(({_PLAIN}|:)*@)?{_PLAIN}*(:[0-9]*)?(/{_PATH})?"
_TAIL = rf"(\?({_PLAIN}|[:@/?])*)?(#({_PLAIN}|[:@/?])*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|(?!//){_PATH}){_TAIL}"
_RELATIVE = f"({_AUTHORITY}|(?!//)({_PLAIN}|@)*(/{_PATH})?){_TAIL}"

_WHOLE = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "uri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE}",
    "uuid": _uuid(_HEX, _HEX),
} | {f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"}

PATTERNS = {name: rf"^({pattern})\z" for name, pattern in _WHOLE.items()}
# These say how a string is used, and allow any.
PATTERNS |= dict.fromkeys(["password", "binary", "path", "file-path", "directory-path"], "")
LONGEST = {"hostname": 253}
