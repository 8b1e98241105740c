//! What the library promises its embedder. The one test has the process to itself, so that it can
//! count what is left over.

use std::fs;

use turnstile::{Disk, End, Error, Vm, Vsock};
use turnstile_bare::step::{Load, Operation};
use turnstile_bare::{Step, command_line};
use turnstile_lab::eventually;

turnstile_lab::needs!(Kvm);

const MEMORY_MIB: u64 = 38;
const AT_ONCE: usize = 20;
const ROUNDS: usize = 10;
/// The number of guests in each round that write without end. The others have nothing to do.
const BUSY: usize = 3;

/// Threads, descriptors, and the mappings of guests' memory and of KVM.
fn resources() -> [usize; 3] {
    let entries = |path| fs::read_dir(path).expect("list /proc").count();
    let maps = fs::read_to_string("/proc/self/smaps").expect("read /proc");
    let size = (MEMORY_MIB << 10).to_string();
    let is_a_vms = |line: &&str| {
        line.contains("anon_inode:") || line.starts_with("Size:") && line.contains(&size)
    };
    [entries("/proc/self/task"), entries("/proc/self/fd"), maps.lines().filter(is_a_vms).count()]
}

#[test]
fn vms_share_a_process_and_leave_nothing_when_dropped_amid_their_io() {
    let dir = tempfile::tempdir().unwrap();
    let kernel = dir.path().join("kernel");
    fs::write(&kernel, turnstile_bare::ELF).unwrap();
    let load = Step::Load(Load {
        operation: Operation::Write,
        depth: 8,
        count: u64::MAX,
        ..Load::default()
    });
    let start = |index: usize| {
        let image = dir.path().join(index.to_string());
        let file = fs::File::options().create(true).append(true).open(&image).unwrap();
        file.set_len(1 << 20).unwrap();
        let step = if index < BUSY { load } else { Step::Idle };
        let builder = Vm::builder().kernel(&kernel).memory_mib(MEMORY_MIB).cpus(2).rng(true);
        let builder = builder.vsock(Vsock::new(image.with_extension("sock")));
        builder.disk(Disk::new(image)).cmdline(command_line(&[step])).start()
    };
    let requests = |vm: &Vm| vm.stats().devices[0].total.requests;

    let before = resources();
    for _ in 0..ROUNDS {
        let vms: [_; AT_ONCE] = std::array::from_fn(|index| start(index).unwrap());
        assert!(start(0).unwrap_err().is_configuration());
        for (index, vm) in vms.iter().enumerate() {
            let is_running = || requests(vm) > 20 || index >= BUSY && !vm.console_tail().is_empty();
            eventually("the guest runs", || is_running().then_some(()));
        }
        assert!(resources().iter().zip(before).all(|(now, before)| *now > before));
        vms[0].stop();
        assert_eq!((vms[0].wait(), vms[1].try_wait()), (End::Stopped, None));
        assert!(matches!(vms[0].pause(), Err(Error::Ended(End::Stopped))));

        // No request completes while another VM makes hundreds.
        vms[1].pause().unwrap();
        let paused_at = requests(&vms[1]);
        let other = requests(&vms[2]);
        eventually("the other goes on", || (requests(&vms[2]) > other + 500).then_some(()));
        assert_eq!(requests(&vms[1]), paused_at);
        vms[1].resume().unwrap();
        eventually("it goes on too", || (requests(&vms[1]) > paused_at + 20).then_some(()));
        vms[BUSY].pause().unwrap();
    }
    // A thread that has been joined is listed for a moment longer.
    eventually("all is freed", || (resources() == before).then_some(()));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1 + AT_ONCE, "a socket is left");
}
