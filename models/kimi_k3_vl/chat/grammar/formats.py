"""A pattern for each `format`. Each matches only what every common validator accepts."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = "([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DATE = (
    "([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    f"|(0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_N = "[0-9]{1,9}"
_DURATION = f"P({_N}W|(?=.)({_N}Y)?({_N}M)?({_N}D)?(T(?=.)({_N}H)?({_N}M)?({_N}S)?)?)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_WORD = f"{_HEX}{{1,4}}"


def _words(most: int) -> str:
    return f"({_WORD}(:{_WORD}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join([f"({_WORD}:){{7}}{_WORD}", *(f"{_words(n)}::{_words(7 - n)}" for n in range(8))])
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9_%+'-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@([a-zA-Z0-9]+(-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{{2,}}"

_NAME = f"([a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = f"({_NAME}|[:@])"
_PATH = f"(/{_SEGMENT}*)*"
_AUTHORITY = rf"//(({_NAME}|:)+@)?({_NAME}*|\[({_IPV6})\])(:[0-9]{{1,5}})?"
_QUERY = rf"(\?({_SEGMENT}|[/?])*)?(#({_SEGMENT}|[/?])*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}{_PATH}|/?{_SEGMENT}+{_PATH}){_QUERY}"
_REFERENCE = f"{_URI}|(/|/?({_NAME}|@)+{_PATH})?{_QUERY}"
_POINTER = "(/([^~/]|~[01])*)*"

# A regular expression with plain classes and one level of groups is valid in every dialect.
_LITERAL = r"[^\x00-\x1f\\^$.*+?()[\]{}|]|\\[dDwWsStn\\^$.*+?()[\]{}|/]"
_CLASS = r"\[\^?(a-z|A-Z|0-9|a-f|A-F|\\[dws]|[a-zA-Z0-9_ .,:;@%+/])+-?\]"
_COUNT = r"([*+?]|\{[0-9]{1,2},?\}|\{[01],[1-9][0-9]?\})?"
_TERM = rf"({_LITERAL}|\.|{_CLASS}){_COUNT}|[$^|]"
_BASE64 = "({0}{{4}})*({0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOST,
    "idn-hostname": f"(?!.*(--|[A-Z])){_HOST}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "iri": _URI,
    "uri-reference": _REFERENCE,
    "iri-reference": _REFERENCE,
    "uri-template": r"([a-zA-Z0-9._~:/?#@!$&()*+,;=-]|\{[+#./;?&]?\w+\*?(,\w+\*?)*\})*",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9]{{1,2}})(#|{_POINTER})",
    "regex": rf"({_TERM}|\((\?:)?({_TERM})*\){_COUNT})*",
    # The rest are pydantic's own.
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "fraction": "-?[0-9]{1,40}(/[1-9][0-9]{0,39})?",
}
