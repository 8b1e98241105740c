//! SMT, and custom and static CPU templates.

use serde_json::{Value, json};
use turnstile_vmm::{CpuTemplate, StaticCpuTemplate, Vm, VmBuilder};

use crate::guest::Program;

const SYSENTER_ESP: u32 = 0x175;
const SYSENTER_EIP: u32 = 0x176;

fn with_template(template: Value) -> VmBuilder {
    Vm::builder().cpu_template(serde_json::from_value(template).unwrap())
}

fn leaf(leaf: &str, register: &str, bitmap: &str) -> Value {
    let modifiers = json!([{ "register": register, "bitmap": bitmap }]);
    json!({ "leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": modifiers })
}

fn cpuid(builder: VmBuilder, leaf: u32) -> [u32; 4] {
    Program::default().cpuid(leaf, 0).start(builder).unwrap().read()
}

fn refusal(builder: VmBuilder) -> String {
    Program::default().start(builder).err().unwrap().to_string()
}

#[test]
fn smt_pairs_the_vcpus_if_there_are_several() {
    for (cpus, smt, shift_and_threads) in [(4, true, [1, 2]), (4, false, [0, 1]), (1, true, [0, 1])]
    {
        assert_eq!(cpuid(Vm::builder().cpus(cpus).smt(smt), 0xb)[..2], shift_and_threads);
    }
    assert!(refusal(Vm::builder().cpus(3).smt(true)).starts_with("smt: "));
}

#[test]
fn a_template_changes_only_its_bits_and_neither_the_topology_nor_the_vendor() {
    let all = "1".repeat(32);
    let modifiers =
        [leaf("0x1", "eax", "0b1x_10"), leaf("0xb", "ebx", &all), leaf("0x0", "ebx", &all)];
    let builder = || with_template(json!({ "cpuid_modifiers": modifiers }));
    assert_eq!(cpuid(builder(), 1)[0], cpuid(Vm::builder(), 1)[0] & !0b1011 | 0b1010);
    for function in [0, 0xb] {
        assert_eq!(cpuid(builder(), function), cpuid(Vm::builder(), function));
    }
}

#[test]
fn a_snapshot_keeps_what_a_template_has_set_and_what_the_guest_has_changed_since() {
    let builder = with_template(json!({
        // Another model than the host's, which must not keep the guest from being restored.
        "cpuid_modifiers": [leaf("0x1", "eax", "0b1110_1110")],
        "msr_modifiers": [{ "addr": "0x175", "bitmap": "0b101" }, { "addr": "0x176", "bitmap": "11" }],
    }));
    let program = Program::default().write_msr(SYSENTER_EIP, 9).read_msr(SYSENTER_ESP);
    let program = program.wait_for_restore().read_msr(SYSENTER_ESP).read_msr(SYSENTER_EIP);
    let mut guest = program.cpuid(1, 0).start(builder.cpus(2)).unwrap();
    assert_eq!(guest.read(), [5]);
    let [esp, eip, signature] = guest.save_and_restore().read();
    assert_eq!([esp, eip, signature & 0xff], [5, 9, 0xee]);
}

#[test]
fn what_the_host_lacks_is_refused_by_name() {
    for (template, words) in [
        (
            json!({ "kvm_capabilities": ["0", "99999"] }),
            "kvm_capabilities: this host's KVM lacks the capability 99999",
        ),
        (
            json!({ "cpuid_modifiers": [leaf("0x777", "eax", "1")] }),
            "cpuid_modifiers: this host's KVM lacks the leaf 0x777",
        ),
        // A register of the x2APIC, which is off. KVM's `ignore_msrs` does not cover those.
        (
            json!({ "msr_modifiers": [{ "addr": "0x8ff", "bitmap": "1" }] }),
            "msr_modifiers: this host's KVM lacks the MSR 0x8ff",
        ),
        // No memory type has the number 2.
        (json!({ "msr_modifiers": [{ "addr": "0x2ff", "bitmap": "010" }] }), "for the MSR 0x2ff"),
    ] {
        let said = refusal(with_template(template));
        assert!(said.contains(words), "{said}");
    }
    let waived = with_template(json!({ "kvm_capabilities": ["99999", "!99999", "0"] }));
    Program::default().start(waived).unwrap();
}

#[test]
fn a_template_is_written_as_it_is_read() {
    let json = json!({
        "kvm_capabilities": ["7", "!8"],
        "cpuid_modifiers": [leaf("0x80000001", "edx", &format!("0b1{}0", "x".repeat(30)))],
        "msr_modifiers": [{ "addr": "0x10a", "bitmap": format!("0b0{}1", "x".repeat(62)) }],
    });
    let template: CpuTemplate = serde_json::from_value(json.clone()).unwrap();
    assert_eq!(serde_json::to_value(template).unwrap(), json);
}

#[test]
fn a_bad_value_is_named_by_its_key() {
    let cpuid = |leaf: Value| json!({ "cpuid_modifiers": [leaf] });
    for (json, words) in [
        (json!({ "reg_modifiers": [] }), "unknown field `reg_modifiers`"),
        (json!({ "kvm_capabilities": ["x"] }), "kvm_capabilities: \"x\""),
        (json!({ "msr_modifiers": [{ "addr": 5 }] }), "msr_modifiers: addr: invalid type"),
        (json!({ "msr_modifiers": [{ "addr": "0x5" }] }), "missing field `bitmap`"),
        (cpuid(leaf("1", "eax", "1")), "cpuid_modifiers: leaf: \"1\""),
        (cpuid(leaf("0x100000000", "eax", "1")), "leaf: \"0x100000000\""),
        (cpuid(leaf("0x1", "rax", "1")), "modifiers: register: unknown variant `rax`"),
        (cpuid(leaf("0x1", "eax", "0b12")), "bitmap: '2'"),
        (cpuid(leaf("0x1", "eax", &"x".repeat(33))), "has over 32 bits"),
    ] {
        let said = serde_json::from_str::<CpuTemplate>(&json.to_string()).unwrap_err().to_string();
        assert!(said.contains(words), "{said}");
        assert_eq!(said.matches(" at line ").count(), 1, "{said}");
    }
}

#[test]
fn a_static_template_suits_only_its_processors() {
    use StaticCpuTemplate::*;
    let hosts = [
        ("GenuineIntel", 0x5_0654),
        ("GenuineIntel", 0x5_0657),
        ("GenuineIntel", 0x6_06a6),
        ("GenuineIntel", 0x8_06f8),
        ("AuthenticAMD", 0xa0_0f11),
        ("AuthenticAMD", 0x5_0657),
    ];
    for (template, suited) in [
        (C3, "yyy---"),
        (T2, "yyy---"),
        (T2S, "yy----"),
        (T2CL, "-yy---"),
        (T2A, "----y-"),
        (V1N1, "------"),
        (None, "yyyyyy"),
    ] {
        for ((vendor, signature), expected) in hosts.into_iter().zip(suited.chars()) {
            match template.template_on(vendor, signature) {
                Ok(_) => assert_eq!(expected, 'y', "{template:?} on {signature:#x}"),
                Err(said) => assert!(
                    expected == '-' && said.starts_with(&format!("{template:?} is for")),
                    "{said}"
                ),
            }
        }
    }
}

#[test]
fn c3_shows_an_ivy_bridge_without_prefetchw() {
    // C3 adds no feature that a host may lack. PVM puts most others back that it hides.
    let template = StaticCpuTemplate::C3.template_on("GenuineIntel", 0x5_0654).unwrap();
    let program = Program::default().cpuid(1, 0).cpuid(0x8000_0001, 0);
    let mut guest = program.start(Vm::builder().cpu_template(template)).unwrap();
    let [signature, _, _, _, _, _, extended, _] = guest.read();
    assert_eq!((signature, extended & 1 << 8), (0x3_06e4, 0));
}
