//! The processor that the guest sees, where that is not simply the host's.

use serde::{Deserialize, Serialize};

use super::VmBuilder;
pub use crate::arch::{CpuTemplate, StaticCpuTemplate};

/// What is set of the vCPUs, beside their number. The methods of [`VmBuilder`] describe the fields.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CpuConfig {
    pub smt: bool,
    pub template: CpuTemplate,
}

#[doc(hidden)]
impl VmBuilder {
    /// Shows each pair of vCPUs as the two threads of a core. There must be one, or an even number.
    pub fn smt(mut self, smt: bool) -> Self {
        self.config.cpu.smt = smt;
        self
    }

    /// Changes the CPUID leaves and the MSRs of every vCPU.
    pub fn cpu_template(mut self, template: CpuTemplate) -> Self {
        self.config.cpu.template = template;
        self
    }
}
