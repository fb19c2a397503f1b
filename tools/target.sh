# shellcheck shell=bash disable=SC2034
# What build-wheel and test-wheel know about a target: `$1` is conda-forge's name for it, and `$2` a Python version.
set -euo pipefail
cd "$(dirname "$0")/.."
target=${1:-linux-64} version=${2:-3.11}
case $target in
    linux-64) platform=linux-x86_64 tag=manylinux_2_28_x86_64 ;;
    linux-aarch64) platform=linux-aarch64 tag=manylinux_2_28_aarch64 ;;
    win-64) platform=win-amd64 tag=win_amd64 ;;
    osx-64) platform=macosx-11.0-x86_64 tag=macosx_11_0_x86_64 ;;
    osx-arm64) platform=macosx-11.0-arm64 tag=macosx_11_0_arm64 ;;
    *) echo "usage: $0 [linux-64|linux-aarch64|win-64|osx-64|osx-arm64] [Python version]" >&2 && exit 2 ;;
esac
work=$PWD/build/wheels/$target-$version
tools=$work/tools   # the compilers, and a Python of this version for this machine
system=$work/system # the target's own Python

install_for_target() { # folder, requirements...
    local platforms=()
    for glibc in {17..28}; do platforms+=(--platform "${tag/_2_28/_2_$glibc}"); done # pip does not imply the older ones
    "$tools/bin/pip" install --quiet --upgrade --only-binary :all: "${platforms[@]}" --target "$@"
}
