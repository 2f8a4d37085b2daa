"""RoPE's fields in a `config.json`.

transformers 5 has `rope_parameters`, where 4 has `rope_theta` and `rope_scaling`.
"""

from burnjax import nn
from burnjax.core import InputError
from burnjax.models.family import Fields
from burnjax.nn._internal import yarn_gain

# The options of each kind of scaling, whose names are the same here.
_OPTIONS = {
    "linear": ["factor"],
    "dynamic": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
    "yarn": ["factor", "beta_fast", "beta_slow", "truncate", "attention_factor"],
    "longrope": ["factor", "short_factor", "long_factor", "attention_factor"],
}
_FIRST_CONTEXT, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_NUMBERS = ("factor", "mscale", "mscale_all_dim", "rope_theta", _FIRST_CONTEXT, _PARTIAL)


def read_rope(fields: Fields, may_be_partial: bool = False) -> Fields:
    """Return `rope_theta`, and any `rope_scaling` and `partial_rotary_factor` of the table."""
    field = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    given = fields.get(field) or {}
    for name, value in given.items():
        if name in _NUMBERS and not (value is None or (type(value) in (int, float) and value >= 0)):
            raise InputError(f"{field} has {name}={value!r}, but expected a positive number.")
    if any(isinstance(x, dict) for x in given.values()):
        raise InputError(f"its RoPE has {given}, but this family's is alike in each layer.")
    options = {"rope_theta": given.get("rope_theta") or fields["rope_theta"]}
    if may_be_partial and given.get(_PARTIAL) is not None:
        options[_PARTIAL] = given[_PARTIAL]
    elif given.get(_PARTIAL) not in (None, 1):
        raise InputError(f"its RoPE has {given}, but this family's turns whole heads.")
    kind = given.get("rope_type") or given.get("type") or "default"
    return options if kind == "default" else options | {"rope_scaling": _read(kind, given, fields)}


def _read(kind: str, given: Fields, fields: Fields) -> Fields:
    if kind not in list(_OPTIONS):
        raise InputError(f"its rope_type is {kind!r}, but expected {' or '.join(_OPTIONS)}.")
    scaling = {name: given[name] for name in _OPTIONS[kind] if given.get(name) is not None}
    longest = fields["max_position_embeddings"]
    first = fields.get(_FIRST_CONTEXT) or given.get(_FIRST_CONTEXT) or longest
    if kind != "linear":
        scaling["original_max_positions"] = longest if kind == "dynamic" else first
    if kind in ("yarn", "longrope"):
        scaling.setdefault("factor", longest / first)
    if kind == "yarn" and given.get("mscale") and given.get("mscale_all_dim"):
        own, other = (yarn_gain(scaling["factor"], given[x]) for x in ("mscale", "mscale_all_dim"))
        scaling.setdefault("attention_factor", own / other)
    return {"kind": kind, **scaling}


def written_rope(theta: float, scaling: nn.RopeScaling | None) -> Fields:
    """In the older form, which both versions read."""
    if scaling is None:
        return {"rope_theta": theta}
    options = {name: getattr(scaling, name) for name in _OPTIONS[scaling.kind]}
    if scaling.kind not in ("linear", "dynamic"):
        options[_FIRST_CONTEXT] = scaling.original_max_positions
    given = {name: x for name, x in options.items() if x is not None}
    return {"rope_theta": theta, "rope_scaling": {"rope_type": scaling.kind, **given}}
