# shellcheck shell=bash

has_target() {
    [[ -d $(rustc --print target-libdir --target "$1" 2>/dev/null) ]]
}

# find_rust TARGET VERSION [install] leaves a Rust on PATH that builds for the target. With "install", it
# fetches one if there is none. conda-forge has each target's library only for some versions.
find_rust() {
    local target=$1 version=$2
    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/gpunorm/rust-$version
    has_target "$target" && return
    if [[ ${3-} == install && ! -d $prefix/lib/rustlib/$target ]]; then
        if command -v rustup >/dev/null; then
            echo "Adding Rust's $target target with rustup."
            timeout 120 rustup target add "$target" && return
        fi
        if command -v micromamba >/dev/null; then
            echo "Installing Rust $version for $target from conda-forge into $prefix."
            micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge \
                "rust=$version" "rust-std-$target=$version"
        fi
    fi
    PATH=$prefix/bin:$PATH
    has_target "$target" && return
    echo "Rust cannot build for $target yet. Run: rustup target add $target" >&2
    return 1
}
