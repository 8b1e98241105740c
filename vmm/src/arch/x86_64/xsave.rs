//! The state components that a guest may enable (Intel SDM 1, "Managing state using the XSAVE
//! feature set").
//!
//! AMX's tile data needs a permission of the host's kernel, which Turnstile does not ask for, since
//! that would hold for the embedder's whole process. Linux 5.17 to 6.3 then still offer the tile
//! configuration. A guest enables all that it is offered, and one without the other is a fault.

use kvm_bindings::kvm_cpuid_entry2 as Leaf;

const EXTENDED_FEATURES: u32 = 7;
const STATE_COMPONENTS: u32 = 0xd;
const TILE_PALETTES: u32 = 0x1d;
const TILE_MULTIPLIER: u32 = 0x1e;

/// XTILECFG and XTILEDATA, in XCR0.
const TILES: u64 = 0b11 << 17;
/// AMX-BF16, AMX-TILE and AMX-INT8, in EDX of the first subleaf of the extended features.
const AMX: u32 = 1 << 22 | 1 << 24 | 1 << 25;
/// AMX-FP16 and AMX-COMPLEX, in EAX and EDX of the second.
const AMX_FP16: u32 = 1 << 21;
const AMX_COMPLEX: u32 = 1 << 8;

/// The x87 and SSE state and the header, with which every XSAVE area starts.
const LEGACY_LEN: u32 = 576;

/// Hides the components that do not fit in `area_len`, the bytes that KVM keeps for each vCPU's
/// state, and the features that are of no use without them.
pub(super) fn restrict(leaves: &mut Vec<Leaf>, area_len: u32) {
    let Some(summary) = leaves.iter().find(|leaf| is_summary(leaf)) else { return };
    let offered = u64::from(summary.edx) << 32 | u64::from(summary.eax);
    let mut usable = offered;
    for leaf in leaves.iter().filter(|leaf| end_of(leaf) > area_len) {
        usable &= !component(leaf);
    }
    if usable & TILES != TILES {
        usable &= !TILES;
        for leaf in leaves.iter_mut() {
            hide_amx(leaf);
        }
    }
    if usable == offered {
        return;
    }
    leaves.retain(|leaf| component(leaf) & offered & !usable == 0);
    let kept = leaves.iter().filter(|leaf| component(leaf) & usable != 0);
    let len = kept.map(end_of).max().unwrap_or(LEGACY_LEN);
    for summary in leaves.iter_mut().filter(|leaf| is_summary(leaf)) {
        summary.eax = (usable & 0xffff_ffff) as u32;
        summary.edx = (usable >> 32) as u32;
        summary.ebx = len;
        summary.ecx = len;
    }
}

fn is_summary(leaf: &Leaf) -> bool {
    leaf.function == STATE_COMPONENTS && leaf.index == 0
}

/// The bit of the component that `leaf` describes, or 0.
fn component(leaf: &Leaf) -> u64 {
    match (leaf.function, leaf.index) {
        (STATE_COMPONENTS, index @ 2..64) => 1 << index,
        _ => 0,
    }
}

/// Where the component that `leaf` describes ends in an XSAVE area.
fn end_of(leaf: &Leaf) -> u32 {
    leaf.ebx.saturating_add(leaf.eax)
}

fn hide_amx(leaf: &mut Leaf) {
    match (leaf.function, leaf.index) {
        (EXTENDED_FEATURES, 0) => leaf.edx &= !AMX,
        (EXTENDED_FEATURES, 1) => {
            leaf.eax &= !AMX_FP16;
            leaf.edx &= !AMX_COMPLEX;
        }
        (TILE_PALETTES | TILE_MULTIPLIER, _) => {
            *leaf = Leaf { eax: 0, ebx: 0, ecx: 0, edx: 0, ..*leaf };
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN_WITH_TILES: u32 = 11008;

    /// What KVM reports on Sapphire Rapids when it offers these components.
    fn sapphire_rapids(offered: u32) -> Vec<Leaf> {
        let leaf =
            |function, index, eax, ebx| Leaf { function, index, eax, ebx, ..Leaf::default() };
        let mut leaves = vec![
            Leaf { edx: !0, ..leaf(EXTENDED_FEATURES, 0, 1, 0) },
            Leaf { ecx: LEN_WITH_TILES, ..leaf(STATE_COMPONENTS, 0, offered, LEN_WITH_TILES) },
            leaf(TILE_PALETTES, 1, 0x0400_2000, 0x0008_0040),
        ];
        let components = [
            (2, 256, 576),
            (5, 64, 1088),
            (6, 512, 1152),
            (7, 1024, 1664),
            (9, 8, 2688),
            (17, 64, 2752),
            (18, 8192, 2816),
        ];
        for (index, len, offset) in components {
            if offered & 1 << index != 0 {
                leaves.push(leaf(STATE_COMPONENTS, index, len, offset));
            }
        }
        leaves
    }

    #[test]
    fn amx_is_hidden_whole_unless_its_data_is_permitted_and_fits() {
        for offered in [0x2_02e7, 0x6_02e7, 0x2e7] {
            let mut leaves = sapphire_rapids(offered);
            restrict(&mut leaves, 4096);
            let [features, summary, palette, components @ ..] = &leaves[..] else { panic!() };
            assert_eq!((summary.eax, features.edx, palette.eax), (0x2e7, 0xfcbf_ffff, 0));
            assert!(components.iter().map(|leaf| leaf.index).eq([2, 5, 6, 7, 9]));
            if offered != 0x2e7 {
                assert_eq!([summary.ebx, summary.ecx], [2696; 2]);
            }
        }
    }

    #[test]
    fn an_embedder_that_has_the_permission_keeps_amx() {
        let mut leaves = sapphire_rapids(0x6_02e7);
        restrict(&mut leaves, LEN_WITH_TILES);
        assert_eq!(leaves, sapphire_rapids(0x6_02e7));
    }
}
