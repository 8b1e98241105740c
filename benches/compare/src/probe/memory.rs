//! A VMM's resident memory, apart from the guest's.

use std::fs;

use anyhow::{Result, ensure};

/// A VMM may pad the guest's mapping to align it.
const PADDING_KIB: u64 = 4 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resident {
    /// With the pages of the program and its libraries, which VMs share.
    pub total_kib: u64,
    /// What each further VM costs.
    pub anonymous_kib: u64,
    /// With shared pages divided among those who share them.
    pub proportional_kib: u64,
}

pub fn resident_outside_guest(pid: u32, guest_mib: u64) -> Result<Resident> {
    sum_other_mappings(&fs::read_to_string(format!("/proc/{pid}/smaps"))?, guest_mib << 10)
}

/// The guest's memory is known by its size.
fn sum_other_mappings(smaps: &str, guest_kib: u64) -> Result<Resident> {
    let mut resident = Resident::default();
    let (mut is_guest, mut candidates) = (false, 0);
    for line in smaps.lines() {
        let Some((key, value)) = line.strip_suffix(" kB").and_then(|line| line.split_once(':'))
        else {
            continue;
        };
        let kib: u64 = value.trim().parse()?;
        match key {
            "Size" => {
                is_guest = (guest_kib..=guest_kib + PADDING_KIB).contains(&kib);
                candidates += u32::from(is_guest);
            }
            "Rss" if !is_guest => resident.total_kib += kib,
            "Anonymous" if !is_guest => resident.anonymous_kib += kib,
            "Pss" if !is_guest => resident.proportional_kib += kib,
            _ => {}
        }
    }
    ensure!(candidates == 1, "{candidates} mappings have the size of the guest's memory");
    Ok(resident)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapping(size: u64, rss: u64, anonymous: u64) -> String {
        format!(
            "1000-2000 rw-p 0 00:00 0\nSize: {size} kB\nRss: {rss} kB\nAnonymous: {anonymous} kB\n"
        )
    }

    #[test]
    fn the_guests_mapping_is_left_out_and_must_be_there() {
        let smaps = mapping(800, 700, 0) + &mapping(262_144, 9000, 9000) + &mapping(2048, 12, 8);
        let resident = sum_other_mappings(&smaps, 262_144).unwrap();
        assert_eq!(resident, Resident { total_kib: 712, anonymous_kib: 8, proportional_kib: 0 });
        assert!(sum_other_mappings(&smaps, 131_072).is_err());
    }
}
