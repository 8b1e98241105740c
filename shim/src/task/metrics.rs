//! A container's cgroup in the guest, as the metrics of cgroup v2 that containerd expects.

use containerd_shim::protos::cgroups_v2::metrics::{IOEntry, Metrics};
use containerd_shim::protos::protobuf::MessageFull;
use containerd_shim::protos::protobuf::reflect::{ReflectValueBox, RuntimeFieldType, RuntimeType};

use crate::guest::protocol::CgroupFiles;

pub const FILES: [&str; 11] = [
    "cpu.stat",
    "io.stat",
    "memory.current",
    "memory.events",
    "memory.max",
    "memory.peak",
    "memory.stat",
    "memory.swap.current",
    "memory.swap.max",
    "pids.current",
    "pids.max",
];

pub fn from_files(files: &CgroupFiles) -> Metrics {
    let text = |name: &str| files.get(name).map_or("", String::as_str);
    let number = |name| {
        if text(name).trim() == "max" { u64::MAX } else { text(name).trim().parse().unwrap_or(0) }
    };
    let lines = |name| text(name).lines().filter_map(|line| line.split_once(' '));

    let mut metrics = Metrics::new();
    fill(metrics.cpu.mut_or_insert_default(), lines("cpu.stat"));
    fill(metrics.memory_events.mut_or_insert_default(), lines("memory.events"));
    let memory = metrics.memory.mut_or_insert_default();
    fill(memory, lines("memory.stat"));
    memory.usage = number("memory.current");
    memory.usage_limit = number("memory.max");
    memory.swap_usage = number("memory.swap.current");
    memory.swap_limit = number("memory.swap.max");
    memory.max_usage = number("memory.peak");
    let pids = metrics.pids.mut_or_insert_default();
    pids.current = number("pids.current");
    pids.limit = number("pids.max");
    for (device, counts) in lines("io.stat") {
        let mut entry = IOEntry::new();
        let numbers = ["major", "minor"].into_iter().zip(device.split(':'));
        fill(
            &mut entry,
            numbers.chain(counts.split(' ').filter_map(|count| count.split_once('='))),
        );
        metrics.io.mut_or_insert_default().usage.push(entry);
    }
    metrics
}

/// The fields have the kernel's own names.
fn fill<'a, M: MessageFull>(message: &mut M, counts: impl Iterator<Item = (&'a str, &'a str)>) {
    for (name, count) in counts {
        if let (Some(field), Ok(count)) = (M::descriptor().field_by_name(name), count.parse())
            && matches!(field.runtime_field_type(), RuntimeFieldType::Singular(RuntimeType::U64))
        {
            field.set_singular_field(message, ReflectValueBox::U64(count));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_go_to_the_fields_of_their_names_and_nonsense_nowhere() {
        let files = [
            ("cpu.stat", "usage_usec 7\npsi 1\nunknown 2\nuser_usec x\n"),
            ("memory.max", "max\n"),
            ("memory.current", "4096\n"),
            ("io.stat", "254:0 rbytes=512 dios=1\n"),
        ];
        let metrics = from_files(&files.map(|(name, text)| (name.into(), text.into())).into());
        assert_eq!((metrics.cpu.usage_usec, metrics.cpu.user_usec), (7, 0));
        assert_eq!((metrics.memory.usage, metrics.memory.usage_limit), (4096, u64::MAX));
        assert_eq!((metrics.io.usage[0].major, metrics.io.usage[0].rbytes), (254, 512));
    }
}
