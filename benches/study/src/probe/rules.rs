//! Puts each of perf's samples in one of the paper's categories, by the rules of `categories.toml`.

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::results::Counts;

pub const HANDLING_EPT: &str = "handling EPT";
pub const FILE_SYSTEM: &str = "file-system processing";
const APPLICATION: &str = "application";
const UNCLASSIFIED: &str = "unclassified";
const IGNORED: &str = "ignored";

pub const CATEGORIES: [&str; 7] = [
    HANDLING_EPT,
    "mode transition",
    "memory processing",
    FILE_SYSTEM,
    "scheduling",
    APPLICATION,
    UNCLASSIFIED,
];

#[derive(Deserialize)]
struct Rules {
    rule: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    category: String,
    command: Vec<String>,
    leaf: Vec<String>,
    under: Vec<String>,
}

/// `text` is what `perf script -F comm,ip,sym` prints: for each sample a line with its command, and
/// one that starts with a tab for each frame.
pub fn classify(text: &str) -> Result<Counts> {
    let Rules { rule: rules } = toml::from_str(include_str!("../../categories.toml"))?;
    let mut counts = Counts::from(CATEGORIES.map(|name| (name.into(), 0)));
    let mut has_symbols = false;
    for sample in text.split("\n\n").filter(|it| !it.trim().is_empty()) {
        let command = sample.lines().rfind(|it| !it.starts_with('\t')).unwrap_or_default().trim();
        let frames = sample.lines().filter_map(|it| it.strip_prefix('\t')?.trim().split_once(' '));
        // The compiler's suffixes, as in `.isra.0`, are no part of the name.
        let frames = frames.filter(|(address, _)| is_in_kernel(address));
        let frames: Vec<_> = frames.filter_map(|(_, symbol)| symbol.split('.').next()).collect();
        has_symbols |= frames.iter().any(|frame| *frame != "[unknown]");
        let applies = |rule: &&Rule| {
            matches(&rule.command, command)
                || frames.first().is_some_and(|leaf| matches(&rule.leaf, leaf))
                || frames.iter().any(|frame| matches(&rule.under, frame))
        };
        let otherwise = if frames.is_empty() { APPLICATION } else { UNCLASSIFIED };
        let category = rules.iter().find(applies).map_or(otherwise, |rule| &rule.category);
        if category != IGNORED {
            *counts.entry(category.into()).or_default() += 1;
        }
    }
    ensure!(has_symbols, "perf took no sample with the kernel's symbols");
    Ok(counts)
}

fn is_in_kernel(address: &str) -> bool {
    u64::from_str_radix(address, 16).is_ok_and(|address| address >> 63 == 1)
}

fn matches(patterns: &[String], name: &str) -> bool {
    let fits =
        |it: &String| it.strip_suffix('*').map_or(it == name, |start| name.starts_with(start));
    patterns.iter().any(fits)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The category of a sample with these frames, the innermost first.
    fn category(command: &str, frames: &str) -> Option<String> {
        let frames: String =
            frames.split_whitespace().map(|it| format!("\tffffffff81000000 {it}\n")).collect();
        let idle = "swapper \n\tffffffff81000000 do_idle\n\n";
        let counts = classify(&format!("{idle}{command} \n{frames}\n")).unwrap();
        assert_eq!(counts.len(), CATEGORIES.len());
        counts.into_iter().find(|(_, count)| *count > 0).map(|(name, _)| name)
    }

    #[test]
    fn intels_and_amds_stacks_fall_in_the_same_categories() {
        for (frames, expected) in [
            (
                "clear_page_erms handle_mm_fault kvm_tdp_page_fault handle_ept_violation",
                HANDLING_EPT,
            ),
            ("clear_page_rep handle_mm_fault npf_interception", HANDLING_EPT),
            ("eventfd_signal_mask handle_ept_misconfig", "mode transition"),
            ("x86_emulate_instruction kvm_mmu_page_fault npf_interception", "mode transition"),
            ("vmx_vcpu_run vcpu_enter_guest.constprop.0", "mode transition"),
            ("do_syscall_64 entry_SYSCALL_64_after_hwframe", "mode transition"),
            ("_copy_to_iter filemap_read ext4_file_read_iter do_syscall_64", FILE_SYSTEM),
            ("zap_pte_range __x64_sys_munmap do_syscall_64", "memory processing"),
            ("finish_task_switch.isra.0 __schedule kvm_vcpu_halt vcpu_run", "scheduling"),
            ("__do_sys_getpid do_syscall_64", UNCLASSIFIED),
            ("", APPLICATION),
        ] {
            assert_eq!(category("fio", frames).as_deref(), Some(expected), "{frames}");
        }
        assert_eq!(category("perf", "vfs_write"), None);
        assert!(classify("perf: no such event\n").is_err());
    }
}
