import re
from pathlib import Path

from reward.models import prefix_sharing

ALLOWED_IMPORT_PREFIXES = (
    "reward.errors",
    "reward.models.prefix_sharing",
    "reward.models.protocol",
    "reward.models.token_counter",
    "reward.models.torch_compat",
    "reward.models.transformers_compat",
)


def test_the_engine_imports_no_backend():
    imported_modules = set()
    for path in Path(prefix_sharing.__file__).parent.glob("*.py"):
        source = path.read_text("utf-8")
        imported_modules.update(re.findall(r"(?m)^\s*(?:from|import) (reward[\w.]*)", source))
    assert imported_modules
    assert [module for module in imported_modules if not module.startswith(ALLOWED_IMPORT_PREFIXES)] == []
