//! Every command is in a shell block, which is either run or says what it needs.

use std::process::Command;

use turnstile_lab::Process;

use crate::assert_no_faults;
use crate::page::{CodeBlock, Page};

const OTHER_LANGUAGES: [&str; 5] = ["json", "rust", "text", "toml", "yaml"];

/// A line that starts so is a command, whatever its block claims to be.
const COMMAND_STARTS: [&str; 5] = ["$ ", "cargo ", "scripts/", "sudo ", "turnstile "];

fn fault(block: &CodeBlock) -> Option<String> {
    if block.is_shell() {
        return shell_fault(block);
    }
    if !OTHER_LANGUAGES.contains(&block.language.as_str()) {
        return Some(format!("its language must be sh, or one of {OTHER_LANGUAGES:?}"));
    }
    if block.language != "text" {
        return None;
    }
    let is_command = |line: &&str| COMMAND_STARTS.iter().any(|start| line.starts_with(start));
    block.text.lines().find(is_command).map(|line| format!("`{line}` belongs in an sh block"))
}

fn shell_fault(block: &CodeBlock) -> Option<String> {
    let says_needs = |line: &str| line.to_lowercase().starts_with("# needs");
    if block.is_run() && block.text.lines().any(says_needs) {
        return Some("the mark must be the first line, as `# Needs: WHAT`".into());
    }
    let first_line = block.text.lines().next().unwrap_or_default();
    if first_line.trim_end().ends_with("Needs:") {
        return Some("the mark does not say what is needed".into());
    }
    let parsed = Process::run(Command::new("bash").args(["-n", "-c", &block.text]));
    if parsed.status.success() { None } else { Some(parsed.stderr) }
}

#[test]
fn every_command_is_in_a_block_that_is_run_or_marked() {
    let blocks: Vec<_> = Page::all().iter().flat_map(Page::code_blocks).collect();
    assert!(blocks.iter().any(CodeBlock::is_run));
    let mut faults = Vec::new();
    for block in &blocks {
        faults.extend(fault(block).map(|fault| format!("{}: {fault}", block.place)));
    }
    assert_no_faults(&faults);
}

#[test]
fn a_command_cannot_hide_from_the_rule() {
    let block =
        |text: &str| Page { name: "a.md".into(), text: text.into() }.code_blocks().remove(0);
    for text in [
        "    ls\n",
        "```\nls\n```",
        "```console\n$ ls\n```",
        "```text\nturnstile ps\n```",
        "```sh\n# Needs: \nls\n```",
        "```sh\nls\n# Needs: a cluster\n```",
        "```sh\n# Needs: a cluster\nls '\n```",
    ] {
        assert!(fault(&block(text)).is_some(), "{text:?} was accepted");
    }
    let marked = block("1. Then:\n\n   ```sh\n   # Needs: a cluster\n   ls\n   ```");
    assert_eq!(fault(&marked), None);
    assert!(!marked.is_run());
}
