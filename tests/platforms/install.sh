#!/usr/bin/env bash
# Sets up Arm Linux under qemu and Windows under Wine in the given folder, and installs plait's wheel in each.
# Needs root on x86-64 Debian, and micromamba. FOLDER/arm/python and FOLDER/windows/python then start those Pythons.
set -euo pipefail
cd "$(dirname "$0")/../.."
mkdir -p "$1"/{arm,windows}
home=$(realpath "$1")

once() { # FOLDER COMMAND...: the command fills the folder, unless it has done so before
    [ -e "$1.done" ] || { rm -rf "$1" && "${@:2}" && touch "$1.done"; }
}

extract() { # FOLDER RELEASE ARCHITECTURE PACKAGES
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
    mmdebstrap --quiet --variant=extract --aptopt='Acquire::Retries "3"' --arch="$3" --include="base-files,$4" "$2" "$1" "$mirror"
}

install() { # FOLDER PLATFORM VERSION FLAGS...
    .venv/bin/uv pip install --quiet --python .venv/bin/python --target "$1" --python-platform "$2" --python-version "$3" \
        --only-binary :all: --constraint constraints.txt --reinstall-package plait "${@:4}" "$home"/wheel/*.whl pytest hypothesis
}

if [ ! -e "$home/arm/root.done" ] || [ ! -e "$home/windows/root.done" ] || ! command -v qemu-aarch64 >/dev/null; then
    apt-get update -qq
    apt-get install -qq --no-install-recommends qemu-user mmdebstrap >/dev/null
fi
once "$home/arm/root" extract "$home/arm/root" bookworm arm64 python3,libstdc++6,libgomp1
# Debian 12's Wine is too old for the wheels that are written in Rust.
once "$home/windows/root" extract "$home/windows/root" trixie amd64 wine64,wine,dash,coreutils
cp "$home"/windows/root/usr/{x86_64-w64-mingw32/lib/zlib1.dll,lib/x86_64-linux-gnu/wine/x86_64-windows} # as installing would
once "$home/windows/conda" micromamba create --yes --quiet --platform win-64 --channel conda-forge --prefix "$home/windows/conda" python=3.12

rm -rf "$home/wheel"
.venv/bin/python -m hatchling build --target wheel --directory "$home/wheel"
install "$home/arm/site" aarch64-manylinux_2_28 3.11 --compile-bytecode autograd scipy
install "$home/windows/conda/Lib/site-packages" x86_64-pc-windows-msvc 3.12

# Pointer authentication is slow to emulate.
cat >"$home/arm/python" <<END
#!/bin/sh
PYTHONPATH='$home/arm/site' exec qemu-aarch64 -cpu max,pauth=off -L '$home/arm/root' '$home/arm/root/usr/bin/python3.11' "\$@"
END

# The mounts and Wine's servers are in namespaces of their own, and so end with the command.
cat >"$home/windows/python" <<END
#!/bin/sh
export WINEPREFIX=/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=;ucrtbase=n,b' LC_ALL=C.UTF-8
export WINEPATH='Z:$home/windows/conda;Z:$home/windows/conda/Library/bin'
unset PYTHONPATH TMPDIR
exec unshare --mount --pid --fork --kill-child sh -ec '
    root="$home/windows/root"
    for folder in /dev /sys "\$PWD" "$home/windows/conda"; do
        mkdir -p "\$root\$folder" && mount --rbind "\$folder" "\$root\$folder"
    done
    mount -t proc proc "\$root/proc"
    chroot "\$root" env -C "\$PWD" /usr/lib/wine/wine64 "$home/windows/conda/python.exe" "\$@"
    chroot "\$root" /usr/lib/wine/wineserver -k || true
' sh "\$@"
END
chmod +x "$home"/{arm,windows}/python
