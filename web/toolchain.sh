# Sourced by scripts/build-web and scripts/test-browser, in this folder.
# shellcheck shell=bash

wasm=wasm32-unknown-unknown
target_dir=${CARGO_TARGET_DIR:-target}

rustup target add "$wasm"

# bindgen MODULE FOLDER, where MODULE is such as debug/gpunorm_demo.
bindgen() {
    cargo run --locked --package bindgen --example bindgen -- "$target_dir/$wasm/$1.wasm" "$2"
}
