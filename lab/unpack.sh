#!/usr/bin/env bash
# unpack.sh FOLDER SUITE ARCHITECTURE PACKAGE...
# Unpacks Debian's packages, with all their dependencies, by an apt that has a state of its own. Writes only in FOLDER.
set -euo pipefail
root=$1
suite=$2
architecture=$3
shift 3
state=$root/.apt

# shellcheck disable=SC2016  # apt expands these
mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
  awk -v suite="$(. /etc/os-release && echo "$VERSION_CODENAME")" '$1 == suite && !found++ { print $2 }')
[ -n "$mirror" ] || { echo "apt has no source for this system's own suite" >&2; exit 1; }

mkdir -p "$root/usr/lib" "$state"/{lists/partial,archives/partial,none}
ln -sfn usr/lib "$root/lib"
touch "$state/status"
printf '#clear APT::Update::%s;\n' Post-Invoke Post-Invoke-Success >"$state/no-hooks"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$state/sources.list"
apt=(apt-get -qq -c "$state/no-hooks" -o "Dir::Etc::sourcelist=$state/sources.list"
  -o "Dir::Etc::sourceparts=$state/none" -o "Dir::State=$state" -o "Dir::State::status=$state/status"
  -o "Dir::Cache=$state" -o "APT::Sandbox::User=$(id -un)" -o "APT::Architecture=$architecture"
  -o "APT::Architectures=$architecture" -o Debug::NoLocking=1)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends "$@"
for package in "$state"/archives/*.deb; do
  dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$root"
done
rm -rf "$state" "$root"/usr/share/{doc,man,locale}
