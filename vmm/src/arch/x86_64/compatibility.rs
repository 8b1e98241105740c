//! Decides whether this host's processor can run a guest that has seen another's CPUID.

use kvm_bindings::kvm_cpuid_entry2 as Leaf;

const SIGNATURE: u32 = 1;
const ADDRESS_SIZES: u32 = 0x8000_0008;
const REGISTERS: [&str; 4] = ["EAX", "EBX", "ECX", "EDX"];

/// The leaves that have a bit for each feature, with the registers that hold those.
const FEATURE_LEAVES: [(u32, u32, &[usize]); 11] = [
    (1, 0, &[2, 3]),
    (7, 0, &[1, 2, 3]),
    (7, 1, &[0, 1, 2, 3]),
    (7, 2, &[3]),
    (0xd, 0, &[0, 3]),
    (0xd, 1, &[0, 2, 3]),
    (0x4000_0001, 0, &[0]),
    (0x8000_0001, 0, &[2, 3]),
    (0x8000_0007, 0, &[3]),
    (0x8000_0008, 0, &[1]),
    (0x8000_0021, 0, &[0]),
];

/// Says what the host, which would give a new guest the leaves `own`, lacks of `saved`.
pub(super) fn check_host(saved: &[Leaf], own: &[Leaf]) -> Result<(), String> {
    if model(saved) != model(own) {
        return Err(format!("it was taken on {}, and this host has {}", model(saved), model(own)));
    }
    for (function, index, registers) in FEATURE_LEAVES {
        let had = find(saved, function, index);
        let has = find(own, function, index);
        for &register in registers {
            if let missing @ 1.. = had[register] & !has[register] {
                return Err(format!(
                    "its guest has a feature that this host lacks: bit {} of {} in the CPUID leaf \
                     {function:#x}.{index}",
                    missing.trailing_zeros(),
                    REGISTERS[register]
                ));
            }
        }
    }
    let [had, has] = [saved, own].map(|leaves| find(leaves, ADDRESS_SIZES, 0)[0] & 0xff);
    if had > has {
        return Err(format!("its guest has {had} address bits, and this host {has}"));
    }
    Ok(())
}

/// The vendor, the family and the model. Steppings of one model can run each other's guests.
fn model(leaves: &[Leaf]) -> String {
    let [_, ebx, ecx, edx] = find(leaves, 0, 0);
    let vendor = [ebx, edx, ecx].map(u32::to_le_bytes);
    let [signature, ..] = find(leaves, SIGNATURE, 0);
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    let model = signature >> 4 & 0xf | signature >> 12 & 0xf0;
    format!("{} family {family} model {model}", vendor.as_flattened().escape_ascii())
}

fn find(leaves: &[Leaf], function: u32, index: u32) -> [u32; 4] {
    let leaf = leaves.iter().find(|leaf| leaf.function == function && leaf.index == index);
    leaf.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
}
