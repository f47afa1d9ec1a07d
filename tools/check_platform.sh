#!/usr/bin/env bash
# Usage: tools/check_platform.sh arm64|windows
# Runs platform_test.py under emulation, on Debian x86-64 as root with micromamba. It takes 10 to 30 minutes.
# Emulation does not test memory ordering.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python_version=$(cat "$root/.python-version")
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"

install_python() {
    local conda_platform=$1 site_packages=$2
    shift 2
    micromamba create -q -y -p "$PWD/python" --platform "$conda_platform" -c conda-forge "python=$python_version"
    python3 - "$root/pyproject.toml" >requirements.txt <<'END'
import pathlib, sys, tomllib
print(*tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"]["dependencies"], sep="\n")
END
    # This dependency is pure Python, but publishes no wheel.
    python3 -m pip wheel -q --no-deps --wheel-dir wheels liac-arff
    python3 -m pip install -q --no-compile --only-binary :all: --python-version "$python_version" --find-links wheels \
        --target "$site_packages" -r requirements.txt hypothesis "$@"
    cp -r "$root/src/kdnn" "$root/tests/support" "$site_packages"
    cp "$root/tools/platform_test.py" "$root"/examples/penguins_*.csv .
}

case ${1:-} in
arm64)
    apt-get install -y -qq --no-install-recommends qemu-user-static libc6-arm64-cross >/dev/null
    install_python linux-aarch64 "python/lib/python$python_version/site-packages" \
        --platform={manylinux_2_28,manylinux_2_27,manylinux_2_24,manylinux2014}_aarch64
    python=(qemu-aarch64-static -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "python/bin/python$python_version")
    ;;
windows)
    apt-get install -y -qq --no-install-recommends wine wine64 binutils-mingw-w64-x86-64 >/dev/null
    install_python win-64 python/Lib/site-packages --platform win_amd64 colorama tzdata
    # Wine 8 lacks crealf, VariantToString, and the bcryptprimitives.dll that Polars imports.
    export WINEPREFIX=$PWD/wine WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml="
    wine wineboot -i
    wine winecfg -v win10
    WINEDLLOVERRIDES+=";ucrtbase=n"
    rm python/DLLs/_wmi.pyd
    printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >exports.def
    x86_64-w64-mingw32-as -o empty.o /dev/null
    x86_64-w64-mingw32-ld --shared -e 0 -o python/bcryptprimitives.dll empty.o exports.def
    python=(wine python/python.exe)
    ;;
*)
    echo "Usage: $0 arm64|windows" >&2
    exit 2
    ;;
esac

export NUMBA_CACHE_DIR=cache
"${python[@]}" platform_test.py </dev/null 2>&1 | cat
"${python[@]}" platform_test.py --cached </dev/null 2>&1 | cat
