#!/bin/sh
# Builds target/wheels/zrl-*-manylinux_2_28_x86_64.whl with conda-forge's compiler for glibc 2.28. It needs micromamba.
set -eu
tools=$PWD/target/manylinux/tools
[ -d "$tools" ] || micromamba create --yes --quiet --prefix "$tools" --channel conda-forge gxx_linux-64=12 sysroot_linux-64=2.28

export CC="$tools/bin/x86_64-conda-linux-gnu-gcc" CXX="$tools/bin/x86_64-conda-linux-gnu-g++"
# Its own specs would add the tools' folder to the binary's search path.
sed 's/%{!static:-rpath [^}]*}//' "$("$CC" -print-file-name=specs)" > "$tools/specs"
# rustc tells a compiler from a bare linker by its name. Under another name, gcc would get ld's flags and ignore them.
linker=$tools/manylinux-gcc
printf '#!/bin/sh\nexec "%s" -specs="%s" "$@"\n' "$CC" "$tools/specs" > "$linker"
chmod +x "$linker"
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER="$linker"
.venv/bin/maturin build --release --locked --compatibility manylinux_2_28 --target-dir target/manylinux --out target/wheels

refuse() {
    rm target/wheels/zrl-*manylinux_2_28*.whl
    echo "error: $1" >&2
    exit 1
}

# maturin's own audit would copy libtorch into the wheel, so the tag is checked here.
too_new='GLIBC_2\.(29|[3-9][0-9])|GLIBCXX_3\.4\.(2[5-9]|[3-9][0-9])|CXXABI_1\.3\.(1[2-9]|[2-9][0-9])|GCC_(8|9|1[0-9])\.'
if objdump --dynamic-syms target/manylinux/release/zrl target/manylinux/release/build/zrl-*/out/libzrl_nccl.so | grep -E "$too_new"; then
    refuse "these symbols are newer than manylinux_2_28"
fi
if objdump --private-headers target/manylinux/release/zrl | grep 'NEEDED.*cuda'; then
    refuse "the program needs these libraries, so it would not start with a CPU-only torch"
fi
