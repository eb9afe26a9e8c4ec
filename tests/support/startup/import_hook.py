"""Register the fake encoder when commonsight is imported, without importing commonsight early."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader

REGISTRY_MODULE = "commonsight.vision.encoders"


class _RegistryLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        module.ENCODERS["fake"] = "fake_encoder:FakeEncoder"


class _RegistryFinder:
    def find_spec(self, name, path=None, target=None):
        if name != REGISTRY_MODULE:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = _RegistryLoader(name, spec.origin)
        return spec


def register_fake_encoder():
    """Make `fake` a value of `--features` in this process. Call it before commonsight is imported."""
    assert REGISTRY_MODULE not in sys.modules, f"{REGISTRY_MODULE} was imported before its import hook"
    sys.meta_path.insert(0, _RegistryFinder())
