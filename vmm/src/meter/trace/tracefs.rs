//! Finds KVM's tracepoints, and where their fields lie. That varies between kernels.

use std::ops::Range;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::permission;
use crate::arch::exit_reasons::{self, Numbering};
use crate::arch::marks_mmio_pages;
use crate::stats::host::Host;

const MOUNTS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

/// How much of KVM's exits is counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Counting {
    /// What KVM and the devices count anyway. The tracepoints stay off, so this costs nothing.
    #[default]
    Basic,
    /// Adds exits by reason and EPT violations by region, where the tracepoints can be used.
    Reasons,
    /// Adds the time that exits take, for two samples with each.
    Timed,
}

/// A little-endian number in a raw sample.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Field(Range<usize>);

impl Field {
    pub(super) fn bytes(&self) -> Range<usize> {
        self.0.clone()
    }

    pub(super) fn get(&self, raw: &[u8]) -> u64 {
        let bytes = raw.get(self.bytes()).unwrap_or_default();
        bytes.iter().rfold(0, |value, byte| value << 8 | u64::from(*byte))
    }
}

/// The tracepoints that a VM uses.
#[derive(Clone, Debug)]
pub(crate) struct Tracepoints {
    /// Which tracepoint a sample is from.
    pub(super) kind: Field,
    pub(super) exit: u64,
    /// The fields that tell an exit's reason.
    pub(super) reason: [Field; exit_reasons::TRACEPOINT_FIELDS.len()],
    pub(super) numbering: &'static Numbering,
    /// A second tracepoint, since not every processor's exit says which address faulted.
    pub(super) page_fault: u64,
    pub(super) address: Field,
    /// The entry tracepoint, if exits are to be timed.
    pub(super) entry: Option<u64>,
    /// Whether the exit tracepoint tells a later access to an MMIO page from a violation.
    pub(super) shows_misconfigurations: bool,
}

impl Tracepoints {
    /// Fails with the reason, and how to change that.
    pub(crate) fn find(counting: Counting, host: Host) -> Result<Self, String> {
        if counting == Counting::Basic {
            return Err("they are an opt-in: --counters reasons".into());
        }
        let numbering = Numbering::of(host.virtualization)
            .ok_or("this host's KVM is a software one, whose exit tracepoint never fires")?;
        let entry =
            if counting == Counting::Timed { Some(Format::read("kvm_entry")?) } else { None };
        let points = Self::from_formats(
            numbering,
            &Format::read("kvm_exit")?,
            &Format::read("kvm_page_fault")?,
            entry.as_ref(),
        )
        .ok_or("KVM's tracepoints lack a field; they have all from Linux 5.10 on")?;
        Ok(Self { shows_misconfigurations: marks_mmio_pages(host.virtualization), ..points })
    }

    pub(super) fn from_formats(
        numbering: &'static Numbering,
        exit: &Format,
        page_fault: &Format,
        entry: Option<&Format>,
    ) -> Option<Self> {
        let reason = exit_reasons::TRACEPOINT_FIELDS.iter().filter_map(|name| exit.field(name));
        Some(Self {
            kind: exit.field("common_type")?,
            exit: exit.id()?,
            reason: reason.collect::<Vec<_>>().try_into().ok()?,
            numbering,
            page_fault: page_fault.id()?,
            address: page_fault.field("fault_address")?,
            entry: entry.and_then(Format::id),
            shows_misconfigurations: true,
        })
    }
}

/// The text of a tracepoint's `format` file.
pub(super) struct Format(pub(super) String);

impl Format {
    fn read(name: &str) -> Result<Self, String> {
        let read = |mount| fs::read_to_string(format!("{mount}/events/kvm/{name}/format"));
        let [usual, older] = MOUNTS;
        read(usual).or_else(|error| read(older).map_err(|_| error)).map(Self).map_err(|error| {
            if error.kind() == io::ErrorKind::NotFound {
                format!("tracefs is not mounted; as root: mount -t tracefs tracefs {usual}")
            } else {
                format!(
                    "{usual} cannot be read; {}, after `mount -o remount,mode=750,gid=GROUP {usual}`",
                    permission::remedy()
                )
            }
        })
    }

    fn id(&self) -> Option<u64> {
        self.0.lines().find_map(|line| line.strip_prefix("ID: "))?.parse().ok()
    }

    /// Reads a line like `field:u32 isa; offset:24; size:4; signed:0;`.
    fn field(&self, name: &str) -> Option<Field> {
        let rest = self.0.split_once(&format!(" {name};"))?.1;
        let number = |key| rest.split_once(key)?.1.split_once(';')?.0.parse::<usize>().ok();
        let offset = number("offset:")?;
        Some(Field(offset..offset + number("size:")?))
    }
}
