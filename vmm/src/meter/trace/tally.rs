//! Turns one vCPU's samples into counts.

use std::collections::BTreeMap;

use super::tracefs::Tracepoints;
use crate::arch::exit_reasons::{self, EPT_MISCONFIG, EPT_VIOLATION};
use crate::meter::regions::RegionMap;
use crate::stats::{Counts, Samples};

type Sums = BTreeMap<&'static str, u64>;

pub(super) struct Tally {
    points: Tracepoints,
    regions: RegionMap,
    exits: Sums,
    violations: Sums,
    time_ns: Sums,
    /// The exit that the vCPU has not come back from, and its time.
    open_exit: Option<(&'static str, u64)>,
    /// Whether that exit is yet to be counted, because its name depends on its address.
    awaits_address: bool,
    /// Whether that exit is an EPT violation whose fault has not been seen.
    awaits_fault: bool,
    /// The violations whose fault never came.
    missing_faults: u64,
}

impl Tally {
    pub(super) fn new(points: Tracepoints, regions: RegionMap) -> Self {
        let violations = RegionMap::NAMES.map(|name| (name, 0)).into();
        Self {
            points,
            regions,
            exits: Sums::new(),
            violations,
            time_ns: Sums::new(),
            open_exit: None,
            awaits_address: false,
            awaits_fault: false,
            missing_faults: 0,
        }
    }

    pub(super) fn add(&mut self, time_ns: u64, raw: &[u8]) {
        let points = &self.points;
        let kind = points.kind.get(raw);
        if kind == points.exit {
            let reason = exit_reasons::name(points.reason.each_ref().map(|field| field.get(raw)));
            self.count_awaiting_exit();
            self.missing_faults += u64::from(self.awaits_fault);
            self.awaits_fault = reason == EPT_VIOLATION;
            self.open_exit = Some((reason, time_ns));
            if reason == EPT_VIOLATION && !self.points.shows_misconfigurations {
                self.awaits_address = true;
            } else {
                *self.exits.entry(reason).or_default() += 1;
            }
        } else if kind == points.page_fault {
            self.add_fault(points.address.get(raw));
        } else {
            self.count_awaiting_exit();
            if let Some((reason, since)) = self.open_exit.take() {
                *self.time_ns.entry(reason).or_default() += time_ns.saturating_sub(since);
            }
        }
    }

    fn add_fault(&mut self, address: u64) {
        self.awaits_fault = false;
        // The tracepoint also fires for AMD's misconfigurations, and for the faults of shadow paging.
        let Some((EPT_VIOLATION, since)) = self.open_exit else { return };
        let region = self.regions.name(address);
        if self.awaits_address && region == RegionMap::MMIO {
            self.open_exit = Some((EPT_MISCONFIG, since));
        } else {
            *self.violations.entry(region).or_default() += 1;
        }
        self.count_awaiting_exit();
    }

    fn count_awaiting_exit(&mut self) {
        if std::mem::take(&mut self.awaits_address)
            && let Some((reason, _)) = self.open_exit
        {
            *self.exits.entry(reason).or_default() += 1;
        }
    }

    /// Makes the next sample belong to no exit, as after a loss.
    pub(super) fn interrupt(&mut self) {
        self.count_awaiting_exit();
        self.open_exit = None;
        self.awaits_fault = false;
    }

    /// How many samples have not come, given KVM's own count of the exits.
    pub(super) fn missing(&self, total: Option<u64>) -> u64 {
        let seen = self.exits.values().sum::<u64>() + u64::from(self.awaits_address);
        total.unwrap_or(0).saturating_sub(seen) + self.missing_faults
    }

    pub(super) fn samples(&self, lost: u64) -> Samples {
        let counts = |sums: &Sums| {
            sums.iter().map(|(name, sum)| (name.to_string(), *sum)).collect::<Counts>()
        };
        Samples {
            lost,
            exits: counts(&self.exits),
            ept_violations: Some(counts(&self.violations)),
            time_ns: self.points.entry.map(|_| counts(&self.time_ns)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tracefs::Format;
    use super::*;
    use crate::arch::exit_reasons::Numbering;
    use crate::stats::host::Virtualization;

    /// A tracepoint whose samples are 64-bit words: its ID, and then `fields`.
    fn format(id: u64, fields: &[&str]) -> Format {
        let fields = ["common_type"].iter().chain(fields).enumerate();
        let line = |(index, name)| format!("\tfield:u64 {name};\toffset:{};\tsize:8;\n", 8 * index);
        Format(format!("ID: {id}\n{}", fields.map(line).collect::<String>()))
    }

    /// Exits have the ID 7, faults 8 and entries 9. The first MiB is RAM.
    fn tally_of(samples: &[(u64, &[u64])], shows_misconfigurations: bool) -> Tally {
        let exit = format(7, &["isa", "exit_reason", "info1", "intr_info"]);
        let fault = format(8, &["fault_address"]);
        let numbering = Numbering::of(Virtualization::Svm).unwrap();
        let points = Tracepoints::from_formats(numbering, &exit, &fault, Some(&format(9, &[])));
        let points = Tracepoints { shows_misconfigurations, ..points.unwrap() };
        let mut tally = Tally::new(points, RegionMap::with_ram(Some(0..1 << 20)));
        for (time, words) in samples {
            tally.add(*time, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
        }
        tally
    }

    #[test]
    fn doorbells_are_no_violations_on_zen_4_which_reports_them_as_such() {
        const DOORBELL: u64 = 0xc000_3000;
        let fault = |address| [vec![7, 2, 0x400, 0x1_0000_0006, 0], vec![8, address], vec![9]];
        let words = [0x1000, DOORBELL, DOORBELL + 4, 0x1000, DOORBELL].map(fault);
        let samples: Vec<_> = (0..).zip(words.iter().flatten().map(Vec::as_slice)).collect();
        let tally = tally_of(&samples, false);
        assert_eq!(tally.exits, [("ept_violation", 2), ("ept_misconfig", 3)].into());
        assert_eq!(tally.violations, [("ram", 2), ("mmio", 0), ("dax", 0), ("pmem", 0)].into());
        assert_eq!(tally.time_ns, [("ept_violation", 4), ("ept_misconfig", 6)].into());
    }

    #[test]
    fn samples_that_went_without_a_notice_are_missing() {
        let violation: &[u64] = &[7, 2, 0x400, 0, 0];
        let samples = [(0, violation), (1, violation), (2, &[8, 0x1000]), (3, violation)];
        for shows_misconfigurations in [true, false] {
            let tally = tally_of(&samples, shows_misconfigurations);
            assert_eq!([None, Some(3), Some(5)].map(|total| tally.missing(total)), [1, 1, 3]);
        }
    }

    #[test]
    fn intel_faults_go_to_their_regions_and_time_to_its_reason() {
        let samples: [(u64, &[u64]); 11] = [
            (100, &[7, 1, 48, 0, 0]),
            (101, &[8, 0xfffff]),
            (130, &[9]),
            (200, &[7, 1, 48, 0, 0]),
            (201, &[8, 0x100000]),
            (205, &[9]),
            (300, &[7, 1, 49, 0, 0]),
            (307, &[9]),
            (400, &[7, 1, 0, 0, 0]),
            (401, &[8, 0]),
            (402, &[9]),
        ];
        let tally = tally_of(&samples, true);
        assert_eq!(
            tally.exits,
            [("ept_violation", 2), ("ept_misconfig", 1), ("exception", 1)].into()
        );
        assert_eq!(tally.violations, [("ram", 1), ("mmio", 1), ("dax", 0), ("pmem", 0)].into());
        assert_eq!(
            tally.time_ns,
            [("ept_violation", 35), ("ept_misconfig", 7), ("exception", 2)].into()
        );
    }
}
