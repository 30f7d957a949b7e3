"""Schemas of the kinds that agents and Moonshot's verifier send as a tool's parameters."""

import functools

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def closed(properties, required=None, **more):
    required = list(properties) if required is None else required
    fields = {"properties": properties, "required": required, "additionalProperties": False}
    return {"type": "object", **fields, **more}


def holding(value, **more):
    return closed({"value": value}, **more)


NODE = closed({"next": {"anyOf": [NULL, {"$ref": "#/$defs/node"}]}, "name": STRING})

SCHEMAS = {
    "anything": {},
    "nothing": closed({}),
    "any value": holding({}),
    "optional keys": closed({"a": STRING, "ab": INTEGER, "abc": NULL}, ["ab"]),
    "odd keys": closed({'a"&amp;': INTEGER, "": NULL, " é🌊/\\\n": STRING, "$ref": NULL}),
    "keyword keys": closed({"format": STRING, "default": NULL, "enum": NULL, "type": NULL}),
    "many keys": closed({f"k{n}": NULL for n in range(70)}, ["k3", "k69"]),
    "undeclared required key": {"required": ["a"], "additionalProperties": INTEGER},
    "forbidden key": {"properties": {"a": False}, "additionalProperties": {"enum": ["x", 1]}},
    "typed extras": {"properties": {"a": STRING}, "additionalProperties": INTEGER},
    "type list": holding({"type": ["string", "null", "integer", "boolean", "object", "array"]}),
    "mixed enum": holding({"enum": [1, -2.5, "1", "", " a\\", None, True, [1], {"format": "x"}]}),
    "narrowed enum": holding({"type": ["boolean", "null"], "enum": [True, "x"]}),
    "const": closed({"a": {"const": "x\ty"}, "b": {"const": {"$ref": "#"}}}),
    "ranges": closed(
        {
            "a": {"type": "number", "minimum": -10.5111111, "maximum": 20.333333333},
            "b": {"type": "integer", "minimum": 0, "maximum": 0},
            "c": {"type": "integer", "exclusiveMinimum": 3, "maximum": 10**16, "format": "int64"},
            "d": {"type": "integer", "multipleOf": 7, "minimum": -50, "maximum": 50},
        }
    ),
    "lengths": holding({"type": "string", "minLength": 2, "maxLength": 4}),
    "pattern": holding({"type": "string", "pattern": r"^[A-Z]{2}/\d+$", "maxLength": 6}),
    "formats": closed({kind: {**STRING, "format": kind} for kind in ("date", "uuid", "email")}),
    "array": holding({"type": "array", "items": {"enum": [1, "a"]}, "minItems": 1, "maxItems": 3}),
    "anyOf": holding({"anyOf": [{**STRING, "maxLength": 1}, {"const": "long"}, holding(NULL)]}),
    "anyOf at the root": {"anyOf": [closed({"a": INTEGER}), closed({"a": NULL, "b": STRING})]},
    "tagged union": {
        "oneOf": [closed({"kind": {"const": k}, "v": v}) for k, v in (("a", NULL), ("b", INTEGER))]
    },
    "allOf": {"allOf": [holding(INTEGER), {"properties": {"value": {"minimum": 1, "maximum": 3}}}]},
    "definitions": holding(
        {"$ref": "#/definitions/a~1b/properties/id"},
        definitions={"a/b": closed({"id": {"enum": ["x", "y"]}})},
    ),
    "ref with siblings": holding({"$ref": "#/$defs/s", "maxLength": 2}, **{"$defs": {"s": STRING}}),
    "ref at the root": {"$ref": "#/$defs/node", "$defs": {"node": NODE}},
    "recursion": holding(
        {"anyOf": [STRING, {"$ref": "#/$defs/node"}]},
        **{"$defs": {"node": NODE}, "$id": "https://example.com/tool.json"},
    ),
    "recursion through the root": holding({"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
    "deep": functools.reduce(lambda inner, _: holding(inner), range(45), NULL),
    "compiler settings": {**holding(INTEGER), "x-guidance": {"key_separator": "="}},
    "key patterns": {"patternProperties": {"^x[0-9]$": INTEGER}, "additionalProperties": False},
    "key count": {"type": "object", "additionalProperties": NULL, "minProperties": 1},
    "rare format": holding({"type": "string", "format": "ipv4"}),
    "id that is no URI": holding({"$ref": "#/$defs/s"}, **{"$id": "a b", "$defs": {"s": STRING}}),
    "decimal": holding({**STRING, "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}),
    "decimal with places": holding(
        {
            **STRING,
            "pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
        }
    ),
    "long text": holding({**STRING, "minLength": 1, "maxLength": 100_000}),
    "condition": closed(
        {"a": {"enum": [1, 2]}, "b": {}},
        **{"if": {"properties": {"a": {"const": 1}}}, "then": {"properties": {"b": NULL}}},
    ),
    "anchor": holding({"$ref": "#here"}, **{"$defs": {"a": {"$anchor": "here", **INTEGER}}}),
}
