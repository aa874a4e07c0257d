//! This crate has no code. Its manifest turns on each feature that any build of the workspace needs
//! of a dependency that all builds share.
//!
//! Cargo compiles a dependency once for each set of its features. Without this crate, the tests
//! would compile Arrow and DataFusion again after a build with no default features had done so.
//! `.ci/first-build` fails, and names the dependency, when a feature is missing here.
