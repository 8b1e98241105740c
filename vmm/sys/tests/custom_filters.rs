//! The user's own seccomp filters take the place of the built-in ones.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::{env, fs, io, thread};

use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP};
use libc::{SYS_clone, SYS_clone3, SYS_fsync, SYS_seccomp};
use turnstile_sys::sandbox::{CustomFilters, Policy, Role, Sandbox, report_violations};
use turnstile_sys::threads::Threads;

const VIOLATE: &str = "TURNSTILE_TEST_VIOLATION";
const LOAD_NUMBER: u64 = 0x20;

fn give(action: u32) -> u64 {
    u64::from(action) << 32 | 0x06
}

/// A program that allows all calls but `calls`.
fn denying(calls: &[i64], action: u32) -> Vec<u64> {
    const SKIP_UNLESS_EQUAL: u64 = 1 << 24 | 0x15;
    let mut program = vec![LOAD_NUMBER];
    for call in calls {
        program.extend([call.cast_unsigned() << 32 | SKIP_UNLESS_EQUAL, give(action)]);
    }
    program.push(give(SECCOMP_RET_ALLOW));
    program
}

fn failing_fsync(errno: i32) -> Vec<u64> {
    denying(&[SYS_fsync], SECCOMP_RET_ERRNO | errno.cast_unsigned())
}

fn file(programs: &[(&str, Vec<u64>)]) -> Vec<u8> {
    bitcode::serialize(&BTreeMap::from_iter(programs.iter().cloned())).unwrap()
}

fn filters(vmm: Vec<u64>, api: Vec<u64>, vcpu: Vec<u64>) -> Arc<CustomFilters> {
    Arc::new(CustomFilters::parse(&file(&[("vmm", vmm), ("API", api), ("vcpu", vcpu)])).unwrap())
}

fn sandbox(vmm: Vec<u64>, vcpu: Vec<u64>) -> Sandbox {
    let sandbox = Sandbox::new(Some(Policy::default()), &[]).unwrap();
    sandbox.with_custom_filters(filters(vmm, Vec::new(), vcpu))
}

/// Makes a call that no built-in filter allows here. The error is `EBADF` if it reaches the kernel.
fn fsync() -> i32 {
    // SAFETY: the call has no pointer, and no descriptor that is open.
    unsafe { libc::fsync(-1) };
    io::Error::last_os_error().raw_os_error().unwrap()
}

fn on_thread<T: Send + 'static>(threads: &Threads, role: Role, work: fn() -> T) -> T {
    let (report, result) = mpsc::channel();
    let thread = threads.spawn("vcpu7".into(), role, move || report.send(work()).unwrap());
    thread.unwrap().join().unwrap();
    result.recv().unwrap()
}

#[test]
fn each_category_has_its_own_program() {
    let threads =
        Threads::confined(sandbox(failing_fsync(libc::EDOM), failing_fsync(libc::EPIPE))).unwrap();
    assert_eq!(on_thread(&threads, Role::Control, fsync), libc::EDOM);
    assert_eq!(on_thread(&threads, Role::Vcpu, fsync), libc::EPIPE);
    // The launcher is no way around both.
    assert_eq!(threads.with_proc(fsync).unwrap(), libc::ENOSYS);

    let filters = filters(Vec::new(), failing_fsync(libc::EXDEV), Vec::new());
    let api = thread::spawn(move || filters.install_api().map(|()| fsync()).unwrap());
    assert_eq!(api.join().unwrap(), libc::EXDEV);
}

#[test]
fn the_program_for_vmm_binds_neither_a_vcpu_nor_the_start_of_threads() {
    let vmm = denying(&[SYS_fsync, SYS_seccomp, SYS_clone, SYS_clone3], SECCOMP_RET_KILL_PROCESS);
    let allowing = denying(&[SYS_seccomp, SYS_clone, SYS_clone3], SECCOMP_RET_KILL_PROCESS);
    for vcpu in [allowing, Vec::new()] {
        let threads = Threads::confined(sandbox(vmm.clone(), vcpu)).unwrap();
        assert_eq!(on_thread(&threads, Role::Vcpu, fsync), libc::EBADF);
        on_thread(&threads, Role::Control, || ());
    }
}

#[test]
fn landlock_stays_where_no_call_is_filtered() {
    let threads = Threads::confined(sandbox(Vec::new(), Vec::new())).unwrap();
    let read = on_thread(&threads, Role::Vcpu, || fs::read("/proc/self/status"));
    assert_eq!(read.unwrap_err().kind(), io::ErrorKind::PermissionDenied);
}

#[test]
fn a_trap_is_reported_even_if_the_program_allows_nothing() {
    if let Ok(kind) = env::var(VIOLATE) {
        report_violations(148).unwrap();
        let trap = match kind.as_str() {
            "one" => denying(&[SYS_fsync], SECCOMP_RET_TRAP),
            _ => vec![give(SECCOMP_RET_TRAP)],
        };
        let threads = Threads::confined(sandbox(failing_fsync(libc::EDOM), trap)).unwrap();
        on_thread(&threads, Role::Vcpu, fsync);
        return;
    }
    for (kind, words) in [("one", "74, fsync("), ("all", "")] {
        let mut copy = Command::new(env::current_exe().unwrap());
        let output = copy.arg("a_trap").env(VIOLATE, kind).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        let expected = format!("the thread vcpu7 made the forbidden system call {words}");
        assert!(said.contains(&expected), "{said}");
        assert_eq!(output.status.code(), Some(148));
    }
}

#[test]
fn the_longest_programs_can_be_installed() {
    let long = |len: usize| [vec![LOAD_NUMBER; len - 1], vec![give(SECCOMP_RET_ALLOW)]].concat();
    for (vmm, vcpu) in [(long(1536), long(1536)), (Vec::new(), long(4000))] {
        let threads = Threads::confined(sandbox(vmm, vcpu)).unwrap();
        assert_eq!(on_thread(&threads, Role::Vcpu, fsync), libc::EBADF);
    }
}

#[test]
fn a_bad_file_is_refused_with_its_fault() {
    let allow = give(SECCOMP_RET_ALLOW);
    let with_vcpu = |vcpu| file(&[("vmm", vec![allow]), ("api", Vec::new()), ("vcpu", vcpu)]);
    let far_jump = 9 << 32 | 0x05;
    for (file, words) in [
        (b"{}".to_vec(), "not a set of filters"),
        (vec![0; CustomFilters::MAX_BYTES + 1], "over 100000 bytes"),
        (file(&[("vmm", Vec::new()), ("vcpu", Vec::new())]), "`api` is missing"),
        (file(&[("main", Vec::new())]), "`main` is none of"),
        (file(&[("VMM", Vec::new()), ("vmm", Vec::new())]), "`vmm` is there twice"),
        (with_vcpu(vec![LOAD_NUMBER]), "refuses the program for `vcpu`"),
        (with_vcpu(vec![far_jump, allow]), "refuses the program for `vcpu`"),
        (with_vcpu(vec![allow; 4001]), "`vcpu` has over 4000 instructions"),
        (with_vcpu(vec![allow; 3072]), "over 3072 instructions together"),
    ] {
        let said = CustomFilters::parse(&file).unwrap_err().to_string();
        assert!(said.contains(words), "{said}");
    }
}
