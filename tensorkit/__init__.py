"""A careful tensor constructor, provenance tracking and parameter constraints for PyTorch."""

__version__ = "0.3.0"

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
from .syncs.scopes import SyncError, allow_syncs, find_syncs, forbid_syncs
from .trainers.tracked import track_trainer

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
    "probe",
    "read_provenance",
    "save_provenance",
    "tensor",
    "track_provenance",
    "track_trainer",
    "tracking",
    "unconstrain",
]
