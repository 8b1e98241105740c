//! Configuration space, as the guest reads it.

use std::{fs, iter};

use turnstile_lab::TestDevice::PhysicalFunction;

use crate::support::{NVME, Turn, Vm, hex};

const PCI_EXPRESS: u8 = 0x10;
const MSIX: u8 = 0x11;
const ARI: u16 = 0x0e;
const SR_IOV: u16 = 0x10;

#[test]
fn the_guest_is_shown_neither_sr_iov_nor_ari() {
    let _turn = Turn::take();
    let address = PhysicalFunction.address();
    let real = fs::read(format!("/sys/bus/pci/devices/{address}/config")).unwrap();
    assert!([ARI, SR_IOV].iter().all(|id| extended_capabilities(&real).contains(id)));

    let mut guest = Vm::new().device(format!("{address},timeout=0")).boot();
    let function = guest.functions(NVME).remove(0);
    let dump = guest.run(&format!("od -An -v -tx1 {function}/config"));
    let shown: Vec<u8> = dump.split_whitespace().map(|it| hex(it).try_into().unwrap()).collect();
    assert_eq!(shown.len(), real.len());
    let plain = capabilities(&shown);
    let extended = extended_capabilities(&shown);
    assert!(plain.contains(&PCI_EXPRESS) && plain.contains(&MSIX), "{plain:x?}");
    assert!(!extended.contains(&ARI) && !extended.contains(&SR_IOV), "{extended:x?}");
    guest.finish();
}

fn capabilities(config: &[u8]) -> Vec<u8> {
    let follow = |pointer: usize| Some(usize::from(config[pointer])).filter(|&at| at != 0);
    iter::successors(follow(0x34), |at| follow(at + 1)).take(48).map(|at| config[at]).collect()
}

fn extended_capabilities(config: &[u8]) -> Vec<u16> {
    let word = |at: usize| u16::from_le_bytes([config[at], config[at + 1]]);
    let next = |at: &usize| Some(usize::from(word(at + 2) >> 4)).filter(|&at| at != 0);
    iter::successors(Some(0x100), next).take(480).map(word).collect()
}
