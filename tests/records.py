"""The devices in tests/devices, as the planner sees them."""

import json
from pathlib import Path

from vkgemm._core.caps import Caps

FILES = {path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).with_name("devices").glob("*.json"))}
RECORDS = {name: Caps.from_json(record["caps"]) for name, record in FILES.items()}
