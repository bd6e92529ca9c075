"""A careful tensor constructor, provenance tracking and parameter constraints for PyTorch."""

__version__ = "0.4.0"

import importlib
from typing import TYPE_CHECKING, Any

from .base.optional import when_imported

if TYPE_CHECKING:
    from .graph.dependency_graph import dependencies, mark
    from .leaks.auditing import audit, audit_script
    from .positions.probing import probe
    from .constraints.cache import cached
    from .constraints.classes import Bounds, GreaterThan, Interval, LessThan, Positive
    from .constraints.modules import constrain, unconstrain
    from .constraints.report import bounds_report
    from .construct.batching import collate
    from .construct.constructor import tensor
    from .provenance.escapes import EscapeError
    from .provenance.files import load_provenance, read_provenance, save_provenance
    from .provenance.functions import (
        clear_provenance,
        detach_provenance,
        gather_provenance,
        get_provenance,
        track_provenance,
    )
    from .provenance.pyro_patch import patch_pyro
    from .provenance.scope import tracking
    from .provenance.opaque_call import opaque
    from .provenance.subclass import ProvenanceTensor
    from .syncs.pretend import pretend_gpu
    from .syncs.scopes import SyncError, allow_syncs, find_syncs, forbid_syncs
    from .trainers.tracked import track_trainer

# Each name is imported when it is first used, so that the command starts without torch.
_HOMES = {
    "graph.dependency_graph": "dependencies mark",
    "leaks.auditing": "audit audit_script",
    "positions.probing": "probe",
    "constraints.cache": "cached",
    "constraints.classes": "Bounds GreaterThan Interval LessThan Positive",
    "constraints.modules": "constrain unconstrain",
    "constraints.report": "bounds_report",
    "construct.batching": "collate",
    "construct.constructor": "tensor",
    "provenance.escapes": "EscapeError",
    "provenance.files": "load_provenance read_provenance save_provenance",
    "provenance.functions": "clear_provenance detach_provenance gather_provenance get_provenance track_provenance",
    "provenance.pyro_patch": "patch_pyro",
    "provenance.scope": "tracking",
    "provenance.opaque_call": "opaque",
    "provenance.subclass": "ProvenanceTensor",
    "syncs.pretend": "pretend_gpu",
    "syncs.scopes": "SyncError allow_syncs find_syncs forbid_syncs",
    "trainers.tracked": "track_trainer",
}
__all__ = [
    "Bounds",
    "EscapeError",
    "GreaterThan",
    "Interval",
    "LessThan",
    "Positive",
    "ProvenanceTensor",
    "SyncError",
    "allow_syncs",
    "audit",
    "audit_script",
    "bounds_report",
    "cached",
    "clear_provenance",
    "collate",
    "constrain",
    "dependencies",
    "detach_provenance",
    "find_syncs",
    "forbid_syncs",
    "gather_provenance",
    "get_provenance",
    "load_provenance",
    "mark",
    "opaque",
    "patch_pyro",
    "pretend_gpu",
    "probe",
    "read_provenance",
    "save_provenance",
    "tensor",
    "track_provenance",
    "track_trainer",
    "tracking",
    "unconstrain",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _rebuild(*stored: Any) -> Any:
    """Stands for `rebuild_v1` among the functions that `torch.load(weights_only=True)` may call."""
    return importlib.import_module(_rebuild.__module__).rebuild_v1(*stored)


_rebuild.__module__ = f"{__name__}.provenance.stored"
_rebuild.__name__ = _rebuild.__qualname__ = "rebuild_v1"
when_imported("torch.serialization", lambda module: module.add_safe_globals([_rebuild]))
