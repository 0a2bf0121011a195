# Sourced by scripts/build-web and scripts/test-browser, in this folder.
# shellcheck shell=bash

wasm=wasm32-unknown-unknown
target_dir=${CARGO_TARGET_DIR:-target}

has_wasm_target() {
    [[ -d $(rustc --print target-libdir --target "$wasm" 2>/dev/null) ]]
}

# Leaves a Rust on PATH that builds for wasm32. With "install", it fetches one if there is none.
find_rust() {
    # conda-forge does not have the wasm32 library of every release.
    local version=1.96.0
    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/gpunorm/rust-$version
    has_wasm_target && return
    if [[ ${1-} == install && ! -d $prefix/lib/rustlib/$wasm ]]; then
        if command -v rustup >/dev/null; then
            echo "Adding Rust's $wasm target with rustup."
            timeout 120 rustup target add "$wasm" && return
        fi
        if command -v micromamba >/dev/null; then
            echo "Installing Rust $version for $wasm from conda-forge into $prefix."
            micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge \
                "rust=$version" "rust-std-$wasm=$version"
        fi
    fi
    PATH=$prefix/bin:$PATH
    has_wasm_target && return
    echo "Rust cannot build for the web yet. Run: rustup target add $wasm" >&2
    return 1
}

# bindgen MODULE FOLDER, where MODULE is such as debug/gpunorm_demo.
bindgen() {
    cargo run --locked --package bindgen --example bindgen -- "$target_dir/$wasm/$1.wasm" "$2"
}
