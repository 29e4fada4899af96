import re
import subprocess
import sys
from pathlib import Path

import pytest

from executorch_vulkan.cli import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_json(command, name):
    assert name in command("--help").out
    text = command(name, "--help").out
    assert "--json" in text
    assert "Exit codes" in text


@pytest.mark.parametrize("name", COMMANDS)
def test_the_manual_has_a_section_whose_flags_exist(command, name):
    manual = (Path(__file__).parents[2] / "docs/command-line.md").read_text()
    section = manual.split(f"\n## {name}\n")[1].split("\n## ")[0]
    flags = set(re.findall(r"(?<![\w-])--[a-z][\w-]+", section))
    assert flags <= set(re.findall(r"--[a-z][\w-]+", command(name, "--help").out))


@pytest.mark.parametrize("arguments", [(), ("frobnicate",), ("bench", "model.pte", "--repeat", "0")])
def test_bad_usage_exits_with_2(command, arguments):
    assert "usage:" in command(*arguments, expect=2).err


def test_an_error_under_json_is_json(command, tmp_path):
    finished = command("inspect", tmp_path / "absent.pte", "--json", expect=2)
    assert "absent.pte" in finished.json["error"]


def test_the_installed_script_runs():
    script = Path(sys.executable).with_name("executorch-vulkan")
    assert "(selected)" in subprocess.run([script, "devices"], capture_output=True, text=True, check=True).stdout
