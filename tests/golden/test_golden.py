"""Files that earlier releases wrote still open."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from executorch_vulkan import runner
from executorch_vulkan.backend.serialize import FORMAT_VERSION
from tests.harness import DEFAULTS, assert_calls_close

STEMS = [Path(__file__).with_name(f"v{version}") for version in range(1, FORMAT_VERSION + 1)]


def run(stem, **options):
    arrays = np.load(stem.with_suffix(".npz"))
    numbers = range(len(arrays) // 2)
    result = runner.run(
        stem.with_suffix(".pte"), [(arrays[f"input{n}"],) for n in numbers], **DEFAULTS.runtime, **options
    )
    assert_calls_close(result.outputs, [[torch.from_numpy(arrays[f"output{n}"])] for n in numbers])
    assert not result.report["validation_messages"]
    return result


@pytest.mark.parametrize("plan", ["buffer", "texture_2d"])
@pytest.mark.parametrize("stem", STEMS, ids=lambda stem: stem.name)
def test_a_program_gives_its_recorded_outputs(stem, plan):
    assert run(stem, plan=plan).delegate_calls[0][0].plan == plan


@pytest.mark.parametrize("stem", STEMS, ids=lambda stem: stem.name)
def test_a_tuning_file_takes_effect(stem, tmp_path):
    untuned = run(stem, device_class="desktop", cache_dir=tmp_path / "cache")
    # A tuning file belongs to one driver, so give it the mark that this one leaves on its pipeline cache.
    mark = re.compile(rb"device [0-9a-f]{16}\n")
    own = mark.search(next(path for path in (tmp_path / "cache").rglob("*") if path.is_file()).read_bytes())[0]
    (tmp_path / "tuning").write_bytes(mark.sub(own, stem.with_suffix(".tuning").read_bytes()))
    tuned = run(stem, device_class="desktop", tuning_file=tmp_path / "tuning")
    assert "ignoring" not in tuned.log
    before, after = (result.delegate_calls[0][0] for result in (untuned, tuned))
    assert (before.plan, before.alternatives) != (after.plan, after.alternatives)
