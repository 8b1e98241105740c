//! The studies. To add one, write a module with an [`Experiment`], and name it in [`ALL`].

mod apps;
mod attack_surface;
mod cpu;
mod disk;
pub mod file_io;
mod fio;
mod memory;
pub mod mmap;
mod network;
pub mod startup;

use crate::experiment::Experiment;
use crate::functions::is_nic;
use crate::settings::Settings;
use crate::stack::Stack;

pub const ALL: [&Experiment; 9] = [
    &file_io::EXPERIMENT,
    &mmap::EXPERIMENT,
    &startup::EXPERIMENT,
    &cpu::EXPERIMENT,
    &memory::EXPERIMENT,
    &disk::EXPERIMENT,
    &network::EXPERIMENT,
    &apps::EXPERIMENT,
    &attack_surface::EXPERIMENT,
];

pub fn chosen(settings: &Settings) -> impl Iterator<Item = &'static Experiment> + Clone {
    ALL.into_iter().filter(|it| settings.has(it.name))
}

/// Whether any of the chosen studies runs the stack `vfio`.
pub fn passes_through(settings: &Settings) -> bool {
    chosen(settings).any(|it| it.chosen_stacks(settings).contains(&Stack::Vfio))
}

/// The most that the work directory holds, besides the root.
pub fn data_mib(settings: &Settings) -> u64 {
    // The data is there as it is, and in an image that has an eighth more.
    chosen(settings).map(|it| (it.data_mib)(settings)).max().unwrap_or(0) * 9 / 4
}

/// The user's device that the run writes to, which the user has to confirm.
pub fn overwritten_device(settings: &Settings) -> Option<&String> {
    let is_written = chosen(settings)
        .any(|it| it.measures_storage && it.chosen_stacks(settings).contains(&Stack::Vfio));
    if is_written { settings.devices.iter().find(|it| !is_nic(it)) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Size;

    #[test]
    fn rounds_are_interleaved_and_leave_out_what_does_not_apply() {
        let mut results = crate::results::sample();
        results.settings = Settings::new(Vec::new(), Size::Full);
        results.settings.stacks = vec![Stack::Host, Stack::Gvisor, Stack::Blk];
        let cases = file_io::EXPERIMENT.chosen_cases(&results.settings);
        let jobs = file_io::EXPERIMENT.jobs(&cases, &results);
        let count = |stack: &Stack, text| {
            jobs.iter().filter(|(it, _)| it.stack == *stack && it.case.contains(text)).count()
        };
        assert_eq!([Stack::Host, Stack::Blk].map(|it| count(&it, "")), [200 + 20, 300 + 40]);
        assert_eq!([Stack::Host, Stack::Blk].map(|it| count(&it, "guest-profile")), [0, 20]);
        assert_eq!(count(&Stack::Gvisor, ""), 0, "the sample's host lacks gVisor");
        assert_eq!(
            [0, 1, 112].map(|index| jobs[index].0.to_string()),
            [
                "file-io: host, read 4 KiB, round 1",
                "file-io: blk, read 4 KiB, round 1",
                "file-io: blk, read 4 KiB, round 2"
            ]
        );
    }
}
