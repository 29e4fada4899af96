#!/usr/bin/env bash
# Packs the benchmarks for a Linux GPU host that has no network, only a driver and a Python with torch and NumPy.
#
#   ./dev exec benchmarks/pack_offline.sh FOLDER [PYTHON]
#
# PYTHON must have the host's minor version. Copy FOLDER there and run FOLDER/run.sh.
set -euo pipefail

if [ $# -lt 1 ] || [ $# -gt 2 ] || [[ $1 == -* ]]; then
  echo "usage: ./dev exec benchmarks/pack_offline.sh FOLDER [PYTHON]" >&2
  exit 2
fi
if [ -e "$1" ]; then
  echo "$1 exists; name a new folder" >&2
  exit 2
fi
root=$(cd "$(dirname "$0")/.." && pwd)
target_python=${2:-python}
mkdir -p "$1"/{tools/bin,tools/lib,loader}
out=$(cd "$1" && pwd)

echo "==> Python packages"
# The versions that this checkout runs with, and without their dependencies: the host's own torch must stay.
read -ra packages < <(python -c '
from importlib.metadata import version
names = "executorch torchao ruamel.yaml tabulate flatbuffers packaging PyYAML ncnn pnnx".split()
print(*(f"{name}=={version(name)}" for name in names))')
"$target_python" -m pip install --quiet --no-deps --no-compile --target "$out/site" "$root" "${packages[@]}"
cp -R "$root/benchmarks" "$out/site/"

echo "==> glslang and the Vulkan loader"
glslang=$(command -v glslang || command -v glslangValidator)
prefix=$(dirname "$(dirname "$glslang")")
cp -L "$glslang" "$out/tools/bin/glslang"
# conda-forge's programs look in ../lib beside themselves.
ldd "$glslang" | awk -v prefix="$prefix/" 'index($3, prefix) == 1 { print $3 }' | xargs -r cp -L -t "$out/tools/lib"
cp -L "$(find "$prefix/lib" -name libvulkan.so.1 -print -quit)" "$out/loader/"

cat >"$out/run.sh" <<'RUN'
#!/usr/bin/env bash
# With no arguments, runs every suite that uses the GPU. Otherwise they go to `python -m benchmarks`.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH=$here/site EXECUTORCH_VULKAN_GLSLANG=$here/tools/bin/glslang EXECUTORCH_VULKAN_CACHE=$here/cache
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$here/loader
[ $# -gt 0 ] || set -- models shaders scaling --seconds 1
exec "${PYTHON:-python3}" -m benchmarks --out "$here/results" "$@"
RUN
chmod +x "$out/run.sh"
echo "==> $out holds $(du -sh "$out" | cut -f1)"
