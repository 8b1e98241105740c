//! The size of the guest's memory.

use turnstile_bare::Step;
use turnstile_bare::line::Memory;

use crate::pick;
use crate::support::*;

/// The first MiB is partly the firmware's, so this rounds up.
fn usable_mib(console: &Console) -> u64 {
    let ram = console.all(pick!(Memory)).into_iter().filter(|range| range.kind == Memory::RAM);
    ram.map(|range| range.bytes).sum::<u64>().div_ceil(1 << 20)
}

#[test]
fn the_usual_spellings_are_understood() {
    let scratch = Scratch::new();
    let sizes =
        [("512", 512), ("512M", 512), ("512m", 512), ("512MiB", 512), ("1G", 1024), ("1.5G", 1536)];
    for (text, mib) in sizes {
        let console = run(scratch.vm(&[Step::Hello]).args(["--memory", text]));
        assert_eq!(usable_mib(&console), mib, "{text}");
    }
    for text in ["lots", "1X", "1,5G", ""] {
        assert_refused(scratch.vm(&[]).args(["--memory", text]), &["--memory", "512M"]);
    }
}

#[test]
fn all_memory_is_usable_around_the_gap_and_4_gib() {
    let scratch = Scratch::new();
    for mib in [3, 3071, 3072, 3073, 4095, 4096, 4097] {
        // With huge pages, a word in every 2 MiB would take all that memory from the host.
        let console = run(scratch.vm_with(DISK, &[Step::Hello, Step::Touch, read(0, 512)]).args([
            "--memory",
            &mib.to_string(),
            "--huge-pages",
            "off",
        ]));
        assert_eq!(usable_mib(&console), mib);
        assert_eq!(console.first(pick!(Touched)).bytes.div_ceil(1 << 20), mib);
        assert_eq!(console.completions(), [read_of(&scratch.read(DISK)[..512])]);
    }
}

#[test]
fn too_little_is_refused_with_a_size_that_is_enough() {
    let scratch = Scratch::new();
    scratch.resize("initrd", 8 << 20);
    let with_memory = |mib: u64| {
        let mut vm = scratch.vm(&[Step::Hello]);
        vm.args(["--initrd", "initrd", "--memory", &mib.to_string()]);
        vm
    };
    let message = assert_refused(&mut with_memory(4), &["--memory", "4 MiB", "initrd"]);
    let needed: u64 = message.split_whitespace().rev().find_map(|word| word.parse().ok()).unwrap();
    assert_refused(&mut with_memory(needed - 1), &["--memory"]);
    assert_eq!(run(&mut with_memory(needed)).first(pick!(Initrd)).bytes, 8 << 20);
    assert_refused(scratch.vm(&[]).args(["--memory", "0"]), &["--memory", "too little"]);
}

/// Linux before 5.14 refuses the advice to populate a range.
#[test]
fn prefault_works_on_a_kernel_that_takes_no_advice() {
    let scratch = Scratch::new();
    let mut command = scratch.vm(&[Step::Wait, Step::Touch]);
    command.args(["--memory", "64M", "--prefault"]);
    let vm =
        start_until_waiting(fail_system_calls(&mut command, &[libc::SYS_madvise], libc::EINVAL));
    assert!(memory_kib(&vm, "Anonymous") >= 64 << 10);
    assert_eq!(resume(vm).first(pick!(Touched)).bytes.div_ceil(1 << 20), 64);
}
