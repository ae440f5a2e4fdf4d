import re
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy/prometheus"
RULES = [
    rule
    for group in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]
]
NAMES = {rule["alert"] for rule in RULES}


@pytest.mark.tools
@pytest.mark.parametrize(
    "check", ["test rules alerts.test.yml", "check config --syntax-only prometheus.yml"]
)
def test_promtool_passes(tool, check):
    subprocess.run([tool("promtool"), *check.split()], cwd=FOLDER, check=True)


def test_every_alert_fires_in_a_unit_test():
    assert {*re.findall(r"Ebbtide\w+", (FOLDER / "alerts.test.yml").read_text())} == NAMES


def test_every_alert_links_to_its_own_runbook_entry():
    page = "docs/how-to/runbook.md"
    assert {*re.findall(r"^### (.*)", (ROOT / page).read_text(), re.MULTILINE)} == NAMES
    for rule in RULES:
        assert rule["annotations"]["runbook_url"] == f"{page}#{rule['alert'].lower()}"
