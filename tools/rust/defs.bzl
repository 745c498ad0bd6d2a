"""The Rust rules. BUILD files load them from here and nowhere else.

Rules and attributes are named as in rules_rust, so that this file can forward to it instead.
See docs/building.md.
"""

load("//tools/rust/private:bindgen.bzl", _rust_bindgen = "rust_bindgen")
load("//tools/rust/private:clippy.bzl", _rust_clippy_aspect = "rust_clippy_aspect")
load(
    "//tools/rust/private:rules.bzl",
    _rust_binary = "rust_binary",
    _rust_library = "rust_library",
    _rust_shared_library = "rust_shared_library",
    _rust_test = "rust_test",
)
load("//tools/rust/private:rustdoc.bzl", _rust_doc = "rust_doc", _rust_doc_test = "rust_doc_test")

rust_binary = _rust_binary
rust_bindgen = _rust_bindgen
rust_clippy_aspect = _rust_clippy_aspect
rust_doc = _rust_doc
rust_doc_test = _rust_doc_test
rust_library = _rust_library
rust_shared_library = _rust_shared_library
rust_test = _rust_test
