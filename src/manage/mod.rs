//! The subcommands that act on this user's VMs by their IDs. `exec` is with the code of a run.

pub mod cp;
pub mod logs;
pub mod ps;
pub mod snapshot;
pub mod stop;
