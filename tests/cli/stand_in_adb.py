"""Stands in for adb. The phone's storage is a folder beside this file, and its shell is this machine's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
SETTINGS = json.loads((HERE / "settings.json").read_text())
PHONE_FOLDER = "/data/local/tmp"


def on_phone(text):
    return text.replace(PHONE_FOLDER, str(HERE / "storage"))


def main(arguments):
    if arguments == ["devices"]:
        print("* daemon started successfully\nList of devices attached")
        print(*(f"{serial}\t{state}" for serial, state in SETTINGS["devices"].items()), sep="\n", end="\n\n")
        return 0
    flag, serial, verb, *rest = arguments
    if flag != "-s" or SETTINGS["devices"].get(serial) != "device":
        sys.exit(f"adb: device '{serial}' not found")
    if verb == "shell":
        # Like adb, it joins its arguments without quoting them.
        script = f"getprop() {{ echo {SETTINGS['abis']}; }}; {on_phone(' '.join(rest))}"
        libraries = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), SETTINGS["libraries"]]))
        environment = os.environ | {"LD_LIBRARY_PATH": libraries}
        return subprocess.run(["sh", "-c", script], cwd=HERE / "storage", env=environment).returncode
    if verb == "push" and SETTINGS.get("full"):
        sys.exit("adb: error: failed to copy: remote No space left on device")
    source, destination = rest
    assert (destination if verb == "push" else source).startswith(PHONE_FOLDER + "/")
    if verb == "push":
        shutil.copyfile(source, on_phone(destination))
    else:
        shutil.copytree(on_phone(source), destination)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
