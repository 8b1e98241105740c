//! All that is specific to the processor's architecture.

mod x86_64;

pub(crate) use x86_64::*;
