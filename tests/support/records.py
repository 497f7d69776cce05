"""The devices in tests/devices, as the planner sees them."""

import json

from tests.support.paths import ROOT
from vkgemm._core.caps import Caps

FILES = {path.stem: json.loads(path.read_text()) for path in sorted((ROOT / "tests/devices").glob("*.json"))}
RECORDS = {name: Caps.from_json(record["caps"]) for name, record in FILES.items()}
