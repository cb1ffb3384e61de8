"""The original names of the library's classes and functions.

A config holds the qualified name of each library object that it refers to, and so does the text
that is hashed for a code digest. A digest cannot be migrated, so that text always uses the names
of format 1. A config uses the current names, and is compared through the original ones.
"""

from purejaxrl.type_aliases import JSON

_PACKAGE_PREFIX = "purejaxrl."

# The qualified name in format 1, by the current one. A method has the name of the class that
# defines it, so it needs an entry when it moves between a base class and a subclass.
_ORIGINAL_NAMES = {
    "MujocoAdapter": "Physics",
    "AutoResetAdapter": "Resetting",
    "OpponentInput": "Seen",
    "OpponentPool": "Pool",
    "ActionSelectionRule": "Rule",
    "NodeStatistics": "Nodes",
    "PPO.collect": "ActorCriticAgent.collect",
    "PQN.init": "NetworkAgent.init",
    "QLearning.collect": "SteppingAgent.collect",
    **{f"A3C.{method}": f"A2C.{method}" for method in ("init", "collect", "update")},
    **{f"{x}.policy": "ActorCriticAgent.policy" for x in ("PPO", "A2C", "A3C", "Reinforce")},
    **{f"{x}.policy": "QNetworkAgent.policy" for x in ("DQN", "PQN")},
    **{f"{x}.policy": "ContinuousAgent.policy" for x in ("TD3", "SAC")},
    **{f"{x}.init": "ReplayAgent.init" for x in ("DQN", "TD3", "SAC")},
    **{f"{x}.collect": "ReplayAgent.collect" for x in ("DQN", "C51", "TD3", "SAC")},
    **{f"{x}.update": "ReplayAgent.update" for x in ("DQN", "C51", "TD3", "SAC")},
}
# The methods that called `super()` in format 1, which made them capture the variable `__class__`.
_SUPER_CALLERS = {
    *(f"{x}.init" for x in ("A2C", "C51", "PPO", "Reinforce", "ReplayAgent")),
    *(f"{x}.collect" for x in ("A2C", "PQN", "Reinforce")),
    "C51.policy",
}


def restore_original_names(config: JSON) -> JSON:
    """Returns `config` as format 1 would have serialized it, for a code digest."""
    if isinstance(config, list):
        return [restore_original_names(item) for item in config]
    if not isinstance(config, dict):
        return config
    fields = {name: restore_original_names(x) for name, x in config.get("fields", {}).items()}
    type_name = _get_original_name(config["type"])
    if _is_library_name(type_name):
        fields.pop("__class__", None)
        is_bound_method = "self" in fields  # whose only field is the instance
        if type_name.removeprefix(_PACKAGE_PREFIX) in _SUPER_CALLERS and not is_bound_method:
            fields["__class__"] = {"type": type_name.rpartition(".")[0]}
    return _replace_type_and_fields(config, type_name, fields)


def adopt_current_names(saved: JSON, current: JSON) -> JSON:
    """Returns the dict `saved` with the names of `current`, if both have the same library type.

    It converts only the top level of `saved`.
    """
    saved_name, current_name = saved.get("type"), current.get("type")
    if not (_is_library_name(saved_name) and _is_library_name(current_name)):
        return saved
    if _get_original_name(saved_name) != _get_original_name(current_name):
        return saved
    fields = {name: x for name, x in (saved.get("fields") or {}).items() if name != "__class__"}
    if "__class__" in current.get("fields", {}):
        fields["__class__"] = current["fields"]["__class__"]
    return _replace_type_and_fields(saved, current_name, fields)


def _is_library_name(type_name: object) -> bool:
    return isinstance(type_name, str) and type_name.startswith(_PACKAGE_PREFIX)


def _get_original_name(type_name: str) -> str:
    if not _is_library_name(type_name):
        return type_name
    name = type_name.removeprefix(_PACKAGE_PREFIX)
    # A renamed class also renames its methods and the definitions nested in them.
    outer_name, dot, inner_name = name.partition(".")
    default = _ORIGINAL_NAMES.get(outer_name, outer_name) + dot + inner_name
    return _PACKAGE_PREFIX + _ORIGINAL_NAMES.get(name, default)


def _replace_type_and_fields(config: JSON, type_name: str, fields: dict[str, JSON]) -> JSON:
    """Returns a copy of `config`. As in any config, `fields` is omitted if it is empty."""
    result = {key: value for key, value in config.items() if key != "fields"} | {"type": type_name}
    return result | {"fields": fields} if fields else result
