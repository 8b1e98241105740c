//! The measuring harness of `turnstile-compare`, `turnstile study` and the passthrough benchmark.
//!
//! [`vmm`], [`oci`] and [`fio`] make the command lines of what is measured, and [`process`] drives
//! them. [`rounds`] orders the trials, during which [`host`], [`usage`] and [`tracefs`] watch from
//! outside. [`stats`] sums the rounds up, and [`markdown`] prints them.
//!
//! This crate is internal to Turnstile and makes no promise of stability.

#![expect(missing_docs, reason = "the crate is internal, and a plain name needs no comment")]

pub mod fio;
pub mod host;
pub mod markdown;
pub mod oci;
pub mod process;
pub mod program;
pub mod rounds;
pub mod stats;
pub mod tracefs;
pub mod undo;
pub mod usage;
pub mod vmm;
