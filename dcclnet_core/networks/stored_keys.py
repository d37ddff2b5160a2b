"""The `state_dict` keys of submodules whose attribute names differ from the names in checkpoints and model files."""

from typing import Any

from torch import nn

_STORED_KEYS = {
    "channel_reduction": "narrow",
    "classifier": "classify",
    "ema_network": "averaged",
    "fusion": "mix",
    "skip_fusion": "join",
}
_ATTRIBUTE_NAMES = {key: name for name, key in _STORED_KEYS.items()}


class StoredKeyModule(nn.Module):
    """Saves and loads its direct children under their stored keys. `named_parameters` still gives attribute names."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the state as `nn.Module.state_dict` does, with stored keys in place of attribute names."""
        state = super().state_dict(*args, **kwargs)
        _rename_children(state, kwargs.get("prefix", ""), _STORED_KEYS)
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # torch passes a copy of the caller's dictionary, and afterward loads the children from that copy.
        _rename_children(state_dict, prefix, _ATTRIBUTE_NAMES)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _rename_children(state: dict[str, Any], prefix: str, new_names: dict[str, str]) -> None:
    """Rename the first component after `prefix` in place. All keys with `prefix` are reinserted to keep their order."""
    for key in [key for key in state if key.startswith(prefix)]:
        name, separator, suffix = key.removeprefix(prefix).partition(".")
        state[f"{prefix}{new_names.get(name, name)}{separator}{suffix}"] = state.pop(key)
