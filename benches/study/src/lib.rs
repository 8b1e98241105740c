//! `turnstile study`: runs papers' comparisons on this machine, and writes a report.
//!
//! Each of the `experiments` lists its cases for the `settings`, and `plan` puts their trials in
//! order. The `runner` has each `trial` done in a fresh sandbox of its `stack`, while the `probe`s
//! watch the host. `results` is the format that is kept, from which `report` and `compare` work.
//!
//! This crate is internal to Turnstile and makes no promise of stability.

mod compare;
mod experiments;
mod host;
mod list;
mod network;
mod options;
pub mod passthrough;
mod plan;
mod probe;
mod program;
mod progress;
mod report;
mod results;
mod root;
mod runner;
mod session;
mod settings;
mod stack;
mod summary;
mod table;
mod trial;
mod undo;
mod workshop;

pub use compare::compare;
pub use host::describe_machine;
pub use list::list;
pub use options::{Other, Run, Study};
pub use runner::{Ending, Runner};
