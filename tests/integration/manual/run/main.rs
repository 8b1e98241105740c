//! Runs every shell block of the manual that is not marked with what it needs.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

#[path = "../page.rs"]
mod page;
mod scratch;

use std::{env, thread};

use crate::page::{CodeBlock, Page};
use crate::scratch::Scratch;

turnstile_lab::needs!(EmulatedHost);

/// Limits the run to some pages, such as `README.md,docs/images.md`.
const PAGES_VARIABLE: &str = "TURNSTILE_MANUAL_PAGES";

/// Runs one page's blocks in order, up to the first that fails.
fn run_page(blocks: &[CodeBlock]) {
    let scratch = Scratch::new();
    for block in blocks {
        let output = scratch.run(&block.text);
        let transcript = format!("{}\n{}{}", block.place, output.stdout, output.stderr);
        assert!(output.status.success(), "{} at {transcript}", output.status);
        println!("{transcript}");
    }
}

#[test]
#[ignore = "it takes minutes; `scripts/test --long` runs it"]
fn every_command_of_the_manual_that_needs_nothing_special_succeeds() {
    let pages = match env::var(PAGES_VARIABLE) {
        Ok(names) => names.split(',').map(|name| Page::read(name.into())).collect(),
        Err(_) => Page::all(),
    };
    let mut count = 0;
    let mut failed = Vec::new();
    for page in pages {
        let mut blocks = page.code_blocks();
        blocks.retain(CodeBlock::is_run);
        if blocks.is_empty() {
            continue;
        }
        count += blocks.len();
        // The thread takes the page's namespaces with it, and its failure spares the other pages.
        if thread::spawn(move || run_page(&blocks)).join().is_err() {
            failed.push(page.name);
        }
    }
    assert!(count > 0, "no block was run");
    assert!(failed.is_empty(), "commands failed in {failed:?}");
}
