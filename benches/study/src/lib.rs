//! `turnstile study`: runs papers' comparisons on this machine, and writes a report.
//!
//! Each of the `experiments` lists its cases for the `settings`. The `runner` has each `trial` done
//! in a fresh `sandbox` of its `stack`, while the `probe`s watch the host. `results` is the format
//! that is kept, from which `report` and `compare` work.
//!
//! This crate is internal to Turnstile and makes no promise of stability.

mod chart;
mod checks;
mod choices;
mod claim;
mod compare;
mod csv_table;
mod experiment;
mod experiments;
mod functions;
mod host;
mod instruction_clock;
mod list;
mod network;
mod options;
pub mod passthrough;
mod probe;
mod progress;
mod report;
mod results;
mod resume;
mod root;
mod rounds;
mod runner;
mod sandbox;
mod scores;
mod settings;
mod stack;
mod summary;
mod trial;
mod work_dir;

pub use compare::compare;
pub use list::list;
pub use options::{Other, Run, Study};
pub use report::rewrite_report;
pub use runner::{Ending, Runner};
